"""E5: text to vectors of length 1, as its model card prescribes. Importing this loads torch."""

from collections.abc import Sequence
from threading import Lock

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoConfig, AutoModel, AutoTokenizer

from outfold.config import EngineSettings
from outfold.corpus.chunking import clean
from outfold.engine.loading import choose_device, choose_dtype, fingerprint, load, load_weights
from outfold.errors import UserError
from outfold.records import Passage

ARCHITECTURES = ("bert", "xlm-roberta")  # those of the English and the multilingual E5
MAX_TOKENS, BATCH = 512, 32

Vectors = NDArray[np.float32]


class Encoder:
    def __init__(self, name: str, settings: EngineSettings) -> None:
        try:
            if (kind := load(AutoConfig.from_pretrained, name).model_type) not in ARCHITECTURES:
                raise UserError(f"{name!r} is a {kind} model.")
            model = load_weights(AutoModel, name, unused=("pooler.",), dtype=torch.float32)
            self._tokenizer = load(AutoTokenizer.from_pretrained, name)
        except UserError as error:
            raise UserError(
                f"agent.dense_model must be an E5 encoder, such as intfloat/e5-small-v2. {error}"
            ) from error
        model.pooler = None  # E5 does not use it, and a checkpoint without one would get a random one
        self.fingerprint, self.width = fingerprint(model), model.config.hidden_size
        self._device = choose_device(settings)
        self._model = model.to(self._device).eval()
        self._mixed = choose_dtype(settings, self._device) == torch.bfloat16
        self._lock = Lock()  # a server searches from several threads, and a tokenizer has state

    def queries(self, queries: Sequence[str]) -> Vectors:
        return self._encode([f"query: {query}" for query in queries])

    def passages(self, passages: Sequence[Passage]) -> Vectors:
        return self._encode([f"passage: {passage.title}\n{passage.text}" for passage in passages])

    def _encode(self, texts: list[str]) -> Vectors:
        vectors = np.empty((len(texts), self.width), np.float32)
        # Under autocast, sums and norms stay in float32. E5's scores lie too close together for pure bfloat16.
        with self._lock, torch.no_grad(), torch.autocast(self._device.type, torch.bfloat16, self._mixed):
            ids = self._tokenizer(list(map(clean, texts)), truncation=True, max_length=MAX_TOKENS)["input_ids"]
            order = sorted(range(len(ids)), key=lambda row: len(ids[row]))  # so that a batch needs little padding
            for start in range(0, len(order), BATCH):
                rows = order[start : start + BATCH]
                batch = self._tokenizer.pad({"input_ids": [ids[row] for row in rows]}, return_tensors="pt")
                states = self._model(**batch.to(self._device)).last_hidden_state.float()
                sums = (states * batch["attention_mask"][..., None]).sum(dim=1)  # the mean, once it is normalised
                vectors[rows] = torch.nn.functional.normalize(sums).cpu().numpy()
        return vectors
