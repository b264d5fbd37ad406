import os
from pathlib import Path

import pytest
from hypothesis import settings

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
SLOW_FILES = {f"test_{name}" for name in ("commands", "engine", "lab", "ranks", "runs", "vllm")}


def pytest_collection_modifyitems(items):
    """Slow files go first, so that the workers finish together."""
    items.sort(key=lambda item: item.path.stem not in SLOW_FILES)


@pytest.fixture(scope="session")
def public_data():
    folder = os.environ.get("OUTFOLD_TEST_DATA")
    if not folder:
        pytest.skip("OUTFOLD_TEST_DATA does not name the folder of public data")
    return Path(folder)


@pytest.fixture
def two_threads():
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from support.tiny import make_model

    return make_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def tiny_corpus(tmp_path_factory):
    from support.tiny import make_corpus

    return make_corpus(tmp_path_factory.mktemp("corpus") / "corpus.jsonl")


@pytest.fixture(scope="session")
def train_tiny(tiny_model, tiny_corpus):
    """`outfold.train` at a size that takes seconds."""
    from support.tiny import SETTINGS

    import outfold

    def train(out, corpus=tiny_corpus, model=tiny_model, settings=None, **options):
        return outfold.train(corpus, out, model=model, settings=SETTINGS | (settings or {}), **options)

    return train


@pytest.fixture(scope="session")
def tiny_run(train_tiny, tmp_path_factory):
    """A finished CrossFit run. Tests that change it copy it first."""
    out = tmp_path_factory.mktemp("run")
    train_tiny(out)
    return out


@pytest.fixture(scope="session")
def full_run(train_tiny, tmp_path_factory):
    from support.tiny import FULL_TUNING

    out = tmp_path_factory.mktemp("full")
    train_tiny(out, settings=FULL_TUNING)
    return out
