import json
import shutil
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.tiny import read_log

import outfold
from outfold.exclusion import History, Leak, assign_folds
from outfold.training import loop


@given(st.lists(st.text(max_size=5), min_size=2, max_size=30), st.integers(0, 99), st.randoms())
def test_folds_are_balanced_whole_and_independent_of_order(sources, seed, random):
    folds = assign_folds(sources, seed)
    sizes = Counter(folds.values())
    assert set(folds) == set(sources)
    assert abs(sizes[0] - sizes[1]) <= 1
    assert assign_folds(random.sample(sources, len(sources)), seed) == folds


def test_the_seed_changes_the_folds():
    assert assign_folds("abcdefghijkl", 0) != assign_folds("abcdefghijkl", 1)


def test_history_is_inherited():
    history = History()
    history.record("warm", None, ["w"])
    history.record("one", "warm", ["a"])
    history.record("two", "one", ["b"])
    history.record("other", "warm", ["c"])
    trained = {v: "".join(s for s in "wabcd" if history.has_trained_on(v, s)) for v in ("warm", "one", "two", "other")}
    assert trained == {"warm": "w", "one": "wa", "two": "wab", "other": "wc"}
    with pytest.raises(Leak):
        history.require_unseen("two", "a")


def late_scores(run):
    rows = read_log(run, "episodes.jsonl")
    return [row for row in rows if row["stage"] == "proposer" and row["round"] == 2 and row["solver"]]


def test_crossfit_scores_with_the_other_fold(tiny_run):
    folds = outfold.folds(tiny_run)["folds"]
    assert late_scores(tiny_run)
    assert all(row["solver"] == f"auxiliary-{1 - folds[row['source']]}.1" for row in late_scores(tiny_run))
    result = outfold.verify(tiny_run)
    assert result["scores"] > len(late_scores(tiny_run))
    assert result["leaks"] == 0


@pytest.mark.parametrize("witness", ["history.jsonl", "episodes.jsonl"])
def test_verify_catches_a_planted_leak(tiny_run, tmp_path, witness):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    score, rows = late_scores(run)[0], read_log(run, witness)
    if witness == "history.jsonl":
        rows[0]["sources"].append(score["source"])  # the warm start, which every solver inherits
    else:
        next(row for row in rows if row["trained"] == score["solver"])["source"] = score["source"]
    (run / witness).write_text("".join(json.dumps(row) + "\n" for row in rows))
    steps = read_log(run, "steps.jsonl")
    steps[-1]["log_bytes"][witness] = (run / witness).stat().st_size
    (run / "steps.jsonl").write_text("".join(json.dumps(step) + "\n" for step in steps))
    result = outfold.verify(run)
    assert result["leaks"] >= 1
    assert {leak["source"] for leak in result["examples"]} == {score["source"]}


def test_the_coupled_loop_leaks_and_shares_round_one(train_tiny, tmp_path):
    train_tiny(coupled := tmp_path / "coupled", method="coupled")
    train_tiny(crossfit := tmp_path / "crossfit", method="crossfit", settings={"rounds": 1})
    assert outfold.verify(coupled)["leaks"] > 0
    assert not any(row["version"].startswith("auxiliary") for row in read_log(coupled, "history.jsonl"))
    first = "checkpoints/round-1.safetensors"
    assert (coupled / first).read_bytes() == (crossfit / first).read_bytes()


def test_a_leak_in_the_loop_raises(train_tiny, tmp_path, monkeypatch):
    def on_everything(self, number, fold):
        self.train_solver(number, loop.auxiliary(fold), self.admitted[number], 2)

    monkeypatch.setattr(loop.Loop, "train_auxiliary", on_everything)
    with pytest.raises(Leak):
        train_tiny(tmp_path)


def test_one_fold_s_labels_do_not_reach_the_other_fold_s_solver(train_tiny, tiny_run, tmp_path, monkeypatch):
    admit = loop.Loop.admit

    def relabelled(self, number):
        questions = admit(self, number)
        questions[:] = [replace(q, answers=("wrong",)) if self.journal.folds[q.source] == 0 else q for q in questions]
        return questions

    monkeypatch.setattr(loop.Loop, "admit", relabelled)
    train_tiny(tmp_path)

    def same(role):
        name = f"training/{role}.1.safetensors"
        return (tmp_path / name).read_bytes() == (tiny_run / name).read_bytes()

    trained = [step["result"]["applied"] for step in read_log(tiny_run, "steps.jsonl") if "auxiliary" in step["stage"]]
    assert trained == [True, True]
    assert same("auxiliary-1")
    assert not same("auxiliary-0")
