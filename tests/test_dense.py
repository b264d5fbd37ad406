import shutil
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from support.tiny import HANDBOOK, make_tokenizer
from transformers import AutoModel, AutoTokenizer, BertConfig, BertModel

import outfold
from outfold.config import EngineSettings
from outfold.errors import UserError
from outfold.progress import Progress
from outfold.records import Hit, Passage
from outfold.retrieval import Index, dense
from outfold.retrieval.dense import DenseRetriever
from outfold.retrieval.encoder import Encoder
from outfold.retrieval.hybrid import HybridRetriever, fuse

EXACT = EngineSettings(device="cpu", dtype="float32")
PASSAGES = [Passage(f"s{n}", f"Boat {n}", "The ferry leaves at dawn. " * (n * n % 150)) for n in range(40)]


def make_encoder(folder, seed=0):
    tokenizer = make_tokenizer()
    tokenizer.pad_token = "<|im_start|>"
    tokenizer.save_pretrained(folder)
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    BertModel(BertConfig(vocab_size=len(tokenizer), initializer_range=0.5, **sizes)).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def name(tmp_path_factory):
    return make_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="module")
def encoder(name):
    return Encoder(name, EXACT)


@pytest.fixture
def index(tmp_path):
    return Index.build(PASSAGES, tmp_path / "index")


class Counting(Progress):
    """Counts the passages encoded, and interrupts once it has seen `limit`."""

    def __init__(self, limit=None):
        self.encoded, self.limit = 0, limit

    def stage(self, label, total):
        self.encoding = label == "Encoding passages"

    def advance(self, units=1):
        self.encoded += units * self.encoding
        if self.encoded == self.limit:
            raise KeyboardInterrupt


def test_search_equals_the_model_cards_recipe_one_text_at_a_time(name, encoder, index):
    model, tokenizer = AutoModel.from_pretrained(name), AutoTokenizer.from_pretrained(name)

    def vector(text):
        states = model(**tokenizer(text, truncation=True, max_length=512, return_tensors="pt")).last_hidden_state
        mean = states[0].mean(dim=0).detach().numpy()
        return mean / np.linalg.norm(mean)

    vectors = np.array([vector(f"passage: {passage.title}\n{passage.text}") for passage in PASSAGES])
    queries = ["When does the ferry leave?", "boat", "boat"]
    for query, hits in zip(queries, DenseRetriever(index, encoder, Progress()).search(queries, 99), strict=True):
        expected = dict(zip(PASSAGES, vectors @ vector(f"query: {query}"), strict=True))
        assert {hit.passage: hit.score for hit in hits} == pytest.approx(expected, abs=1e-5)
        assert [hit.score for hit in hits] == pytest.approx(sorted(expected.values(), reverse=True), abs=1e-5)


def test_odd_queries(encoder, index):
    retriever = HybridRetriever(DenseRetriever(index, encoder, Progress()))
    assert [len(hits) for hits in retriever.search([" ", "\x00\ud800", "x " * 5000], 2)] == [0, 2, 2]
    assert retriever.search([], 2) == []
    assert retriever.dense.search(["boat"], 0) == [[]]


def test_fusion_adds_reciprocal_ranks():
    a, b, c, d = PASSAGES[:4]
    fused = fuse([[Hit(a, 9), Hit(b, 8), Hit(c, 7)], [Hit(d, 0.9), Hit(c, 0.8)]])
    assert fused == [Hit(c, 1 / 63 + 1 / 62), Hit(a, 1 / 61), Hit(d, 1 / 61), Hit(b, 1 / 62)]


def test_a_torn_build_goes_on_and_equals_an_unbroken_one(encoder, index, tmp_path, monkeypatch):
    monkeypatch.setattr(dense, "BLOCK_PASSAGES", 16)
    unbroken = Index(shutil.copytree(index.folder, tmp_path / "unbroken"))
    DenseRetriever(unbroken, encoder, Progress())
    with pytest.raises(KeyboardInterrupt):
        DenseRetriever(index, encoder, Counting(limit=16))
    (partial,) = index.folder.glob("vectors/*.partial")
    partial.write_bytes(partial.read_bytes() + b"torn" * 50)
    DenseRetriever(index, encoder, progress := Counting())
    assert progress.encoded == 24
    (path,) = index.folder.glob("vectors/*.f32")
    assert path.read_bytes() == (unbroken.folder / "vectors" / path.name).read_bytes()
    path.write_bytes(b"short")
    with pytest.raises(UserError, match="damaged"):
        DenseRetriever(index, encoder, Progress())


def test_vectors_belong_to_the_weights_and_not_to_their_place(name, index, tmp_path):
    moved, other = str(shutil.copytree(name, tmp_path / "moved")), make_encoder(tmp_path / "other", seed=1)
    for model, encoded in [(name, 40), (moved, 0), (other, 40), (name, 0)]:
        DenseRetriever(index, Encoder(model, EXACT), progress := Counting())
        assert progress.encoded == encoded


def test_commands_encode_a_corpus_once(name, tiny_corpus, train_tiny, tmp_path, monkeypatch):
    settings = {"agent.retriever": "hybrid", "agent.dense_model": name}
    outfold.index(tiny_corpus, tmp_path / "first")
    outfold.index(tiny_corpus, tmp_path / "first", settings=settings)
    with pytest.raises(UserError, match="another corpus"):
        outfold.index(HANDBOOK, tmp_path / "first", settings=settings)
    monkeypatch.delattr(Encoder, "passages")
    outfold.index(tmp_path / "first", tmp_path / "second", settings=settings)
    train_tiny(tmp_path / "run", corpus=tmp_path / "second", settings=settings | {"rounds": 1})
    assert len(outfold.search(tmp_path / "run", "zebra")) == 3
    assert outfold.search(tmp_path / "run", "zebra", settings={"agent.retriever": "bm25"}) == []
    assert isinstance(outfold.Solver(tmp_path / "run").agent.retriever, HybridRetriever)


def test_an_encoder_that_cannot_serve_is_refused_before_indexing(name, tiny_model, tmp_path, monkeypatch):
    def refused(model, message):
        with pytest.raises(UserError, match=message):
            outfold.index(HANDBOOK, tmp_path / "out", settings={"agent.retriever": "dense", "agent.dense_model": model})
        assert not (tmp_path / "out").exists()

    pickled = shutil.copytree(name, tmp_path / "pickled", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(AutoModel.from_pretrained(name).state_dict(), pickled / "pytorch_model.bin")
    refused(str(pickled), "safetensors")
    save_file({"other": torch.zeros(1)}, pickled / "model.safetensors")
    refused(str(pickled), "lacks .* weights")
    refused(str(tmp_path / "absent"), "agent.dense_model")
    refused(tiny_model, "is a llama model")
    monkeypatch.setitem(sys.modules, "faiss", None)
    refused(name, "dense extra")
