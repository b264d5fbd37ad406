"""The local judge: two small readers, of other families than any policy. A case is resolved only if they agree."""

from collections.abc import Sequence
from itertools import batched
from typing import Any

import torch
from transformers import AutoModelForQuestionAnswering, AutoModelForSeq2SeqLM, AutoTokenizer

from outfold.analysis.auditing.judges import POINTER, WRITER, Reading
from outfold.answers import compatible
from outfold.config import EngineSettings
from outfold.engine.loading import choose_device, load

CONTEXT_TOKENS, ANSWER_TOKENS, BATCH = 512, 24, 16
PROMPT = '{evidence}\n\nAnswer from the text above, or say "unanswerable" if it does not tell. {question}'


class Readers:
    def __init__(self) -> None:
        self._writer = _load(AutoModelForSeq2SeqLM, WRITER)
        self._pointer = _load(AutoModelForQuestionAnswering, POINTER)

    @torch.no_grad()
    def references(self, readings: Sequence[Reading]) -> list[list[str]]:
        """Evidence too long to be read whole is left unresolved: the part cut off might hold the answer."""
        found: list[list[str]] = [[] for _ in readings]
        lengths = {place: self._length(reading) for place, reading in enumerate(readings)}
        places = sorted((place for place in lengths if lengths[place] <= CONTEXT_TOKENS), key=lengths.__getitem__)
        for batch in batched(places, BATCH, strict=False):
            shown = [readings[place] for place in batch]
            for place, written, quoted in zip(batch, self._write(shown), self._point(shown), strict=True):
                found[place] = [written, quoted] if compatible(written, quoted) else []
        return found

    def _length(self, reading: Reading) -> int:
        prompt = PROMPT.format(**reading._asdict())
        return max(len(tokenizer(prompt, verbose=False).input_ids) for _, tokenizer in (self._writer, self._pointer))

    def _write(self, readings: Sequence[Reading]) -> list[str]:
        model, tokenizer = self._writer
        prompts = [PROMPT.format(**reading._asdict()) for reading in readings]
        inputs = tokenizer(prompts, padding=True, return_tensors="pt").to(model.device)
        written = model.generate(**inputs, max_new_tokens=ANSWER_TOKENS, do_sample=False)
        return tokenizer.batch_decode(written, skip_special_tokens=True)

    def _point(self, readings: Sequence[Reading]) -> list[str]:
        model, tokenizer = self._pointer
        inputs = tokenizer(*map(list, zip(*readings, strict=True)), padding=True, return_tensors="pt")
        output = model(
            input_ids=inputs.input_ids.to(model.device), attention_mask=inputs.attention_mask.to(model.device)
        )
        quotes = []
        for row, reading in enumerate(readings):
            inside = torch.tensor([part == 1 for part in inputs.sequence_ids(row)])
            spans = (inside[:, None] & inside).triu().tril(ANSWER_TOKENS)
            scores = (output.start_logits[row, :, None] + output.end_logits[row]).cpu().masked_fill(~spans, -torch.inf)
            first, last = divmod(int(scores.argmax()), len(inside))
            offsets = inputs.encodings[row].offsets
            quotes.append(reading.evidence[offsets[first][0] : offsets[last][1]])
        return quotes


def _load(kind: Any, name: str) -> tuple[Any, Any]:
    model = load(kind.from_pretrained, name, use_safetensors=True, dtype=torch.float32)
    return model.to(choose_device(EngineSettings())).eval(), load(AutoTokenizer.from_pretrained, name)
