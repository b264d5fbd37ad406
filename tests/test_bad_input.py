"""Each mistake is named, and nothing is written or overwritten."""

import pytest

from outfold import UserError


def listing(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"corpus": "missing"}, "missing does not exist"),
        ({"corpus": "empty"}, "no text to index"),
        ({"corpus": "one"}, "needs at least 2"),
        ({"settings": {"solver.update": 3}}, "Did you mean solver.updates"),
        ({"settings": {"solver.updates": "many"}}, "Bad value 'many' for solver.updates"),
        ({"settings": {"proposer.hop_weights": [1, 1, 1, 1]}}, "more hops than agent.turns"),
        ({"preset": "huge"}, "Unknown preset"),
        ({"method": "other"}, "Bad value 'other' for method"),
        ({"method": "supervised"}, "--questions"),
        ({"questions": "missing.jsonl"}, "missing.jsonl does not exist"),
        ({"config": "one/a.txt"}, "Cannot read the settings"),
        ({"model": "./no/such/model"}, "Cannot load the model"),
        ({"model": "empty"}, "Cannot load the model"),
        ({"out": "one"}, "holds something other than a run"),
        ({"out": "one/a.txt"}, "holds something other than a run"),
        ({"out": "one/a.txt/run"}, "Cannot write a run"),
        ({"out": "theirs"}, "holds something other than a run"),
        ({"out": "empty", "corpus": "one"}, "needs at least 2"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(train_tiny, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    for folder in ("empty", "one", "theirs/index"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "one" / "a.txt").write_text("The only document.")
    before = listing(tmp_path)
    with pytest.raises(UserError, match=message):
        train_tiny(**{"out": "run"} | options)
    assert listing(tmp_path) == before
