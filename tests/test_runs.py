import errno
import json
import os
import shutil
from pathlib import Path
from random import Random

import pytest
from support.faults import FAULTS, train_in_child
from support.tiny import SETTINGS, contents, make_model, read_log

import outfold
from outfold import UserError
from outfold.runs import Journal, Log, Run, is_run, opening

KILL_POINTS = int(os.environ.get("OUTFOLD_KILL_POINTS", len(FAULTS)))
STORED = Path(__file__).parent / "stored"


@pytest.fixture(scope="module")
def arguments(tiny_model, tiny_corpus):
    return {"corpus": tiny_corpus, "model": tiny_model, "settings": SETTINGS}


@pytest.fixture(scope="module")
def unbroken(arguments, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    assert train_in_child(arguments | {"out": out}) == 0
    return contents(out)


@pytest.mark.parametrize("seed", range(KILL_POINTS))
def test_a_killed_run_resumes_to_the_same_result(arguments, unbroken, tmp_path, seed):
    # Every step writes at least twice, and the last few are left so that a delayed signal still lands.
    write = Random(seed).randrange(2 * len(unbroken["steps.jsonl"]) + 10)
    assert train_in_child(arguments | {"out": tmp_path}, FAULTS[seed % len(FAULTS)], write, seed) != 0
    finished = list(Run(tmp_path).steps.values()) if is_run(tmp_path) else []
    assert len(finished) < len(unbroken["steps.jsonl"])
    assert train_in_child(arguments | {"out": tmp_path}) == 0
    assert contents(tmp_path) == unbroken
    assert read_log(tmp_path, "steps.jsonl")[: len(finished)] == finished  # their timings too, so none ran again


def test_stopping_after_every_step_in_turn_changes_nothing(train_tiny, tiny_run, tmp_path, monkeypatch):
    commit, stops = Journal._commit, 0

    def commit_and_stop(self, step):
        commit(self, step)
        raise KeyboardInterrupt

    monkeypatch.setattr(Journal, "_commit", commit_and_stop)
    while stops <= 100:
        try:
            train_tiny(tmp_path)
            break
        except KeyboardInterrupt:
            stops += 1
    assert stops == len(Run(tiny_run).steps)
    assert {step["applied"] for step in Run(tmp_path).results("solver")} == {True, False}
    assert contents(tmp_path) == contents(tiny_run)


def test_a_kill_while_indexing_leaves_a_folder_that_can_be_used(train_tiny, tiny_run, tmp_path):
    (tmp_path / ".index.building-1").mkdir()
    (tmp_path / opening.LOCK).touch()
    train_tiny(tmp_path)
    assert contents(tmp_path) == contents(tiny_run)


def test_a_finished_run_takes_more_rounds(train_tiny, tiny_run, tmp_path):
    train_tiny(tmp_path, settings={"rounds": 1})
    train_tiny(tmp_path)
    assert contents(tmp_path) == contents(tiny_run)
    assert Run(tmp_path).config.rounds == 2


def test_disk_use_is_one_version_for_each_role(tiny_run):
    roles = [path.name.split(".")[0] for path in (tiny_run / "training").iterdir()]
    assert sorted(roles) == ["auxiliary-0", "auxiliary-1", "proposer", "solver", "warm"]


def test_a_changed_input_is_refused_by_name(train_tiny, tiny_corpus, tmp_path):
    run, model, corpus = tmp_path / "run", make_model(tmp_path / "model"), shutil.copy(tiny_corpus, tmp_path)
    train_tiny(run, corpus, model, {"rounds": 2})
    before = contents(run)
    with pytest.raises(UserError, match=r"seed is 1, but was 0; solver\.batch is 3, but was 4"):
        train_tiny(run, corpus, model, {"solver.batch": 3}, seed=1)
    with pytest.raises(UserError, match="rounds is 1, but round 2 has begun"):
        train_tiny(run, corpus, model, {"rounds": 1})
    with pytest.raises(UserError, match="The corpus differs"):
        Path(corpus).write_text(tiny_corpus.read_text().replace("and", "but"))
        train_tiny(run, corpus, model)
    make_model(model, seed=1)
    with pytest.raises(UserError, match="The model differs"):
        train_tiny(run, tiny_corpus, model)
    with pytest.raises(UserError, match="The model differs"):
        outfold.ask(run, "B?")
    assert contents(run) == before


def test_a_second_writer_is_refused(train_tiny, tiny_run):
    with opening.claimed(tiny_run), pytest.raises(UserError, match="Another process is training"):
        train_tiny(tiny_run)


def test_a_run_inside_its_corpus_is_not_read_as_documents(train_tiny, tiny_corpus, tiny_run, tmp_path):
    shutil.copy(tiny_corpus, tmp_path)
    train_tiny(tmp_path / "run", tmp_path, settings={"rounds": 1})
    train_tiny(tmp_path / "run", tmp_path)
    assert Run(tmp_path / "run").index.fingerprint == Run(tiny_run).index.fingerprint


def test_a_saved_index_trains_the_same(train_tiny, tiny_corpus, tiny_run, tmp_path):
    outfold.index(tiny_corpus, tmp_path / "index")
    train_tiny(tmp_path / "run", tmp_path / "index")
    assert contents(tmp_path / "run") == contents(tiny_run)


def test_a_copied_run_answers(tiny_run, tmp_path):
    assert outfold.ask(shutil.copytree(tiny_run, tmp_path / "copy"), "B?") == outfold.ask(tiny_run, "B?")


def test_a_newer_or_damaged_run_is_refused(tiny_run, tmp_path):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    os.truncate(run / Log.EPISODES, 100)
    with pytest.raises(UserError, match=r"episodes\.jsonl is damaged"):
        outfold.verify(run)
    os.truncate(run / "checkpoints" / "round-2.safetensors", 100)
    with pytest.raises(UserError, match=r"round-2\.safetensors is missing or damaged"):
        outfold.ask(run, "B?")
    (run / "outfold-run.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(UserError, match=r"format 99.*Upgrade"):
        outfold.ask(run, "B?")


@pytest.mark.parametrize("name", ["outfold-run.json", "steps.jsonl"])
def test_a_disk_that_fails_to_answer_once_loses_nothing(train_tiny, tiny_run, tmp_path, monkeypatch, name):
    run, real, looks, failing = shutil.copytree(tiny_run, tmp_path / "run"), os.stat, [], None

    def stat(path, **options):
        if str(path) == str(run / name):
            looks.append(path)
            if len(looks) == failing:
                raise OSError(errno.EIO, "Input/output error")
        return real(path, **options)

    monkeypatch.setattr(os, "stat", stat)
    train_tiny(run)
    assert looks
    for failing in range(1, len(looks) + 1):  # noqa: B007
        looks.clear()
        with pytest.raises(UserError, match="Input/output error"):
            train_tiny(run)
        assert contents(run) == contents(tiny_run)
        assert len(Run(run).index) == len(Run(tiny_run).index)


def test_keys_never_reach_the_run(train_tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_not_a_real_key")
    train_tiny(tmp_path, settings={"rounds": 1})
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"not_a_real_key" in path.read_bytes()]


def test_a_model_s_own_code_is_never_run(train_tiny, tmp_path):
    config = {"model_type": "custom", "auto_map": {"AutoConfig": "code.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "code.py").write_text("raise SystemExit('ran')")
    with pytest.raises(UserError, match="custom code"):
        train_tiny(tmp_path / "run", model=str(tmp_path))


def test_the_stored_run_of_format_1_opens_answers_and_goes_on(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    run = Run(Path("run-1"))
    assert run.checkpoints == ["base", "warm", "round-1", "round-2"]
    assert (len(run.index), len(run.folds)) == (16, 16)
    assert outfold.verify("run-1")["leaks"] == 0
    asked = [row for row in run.rows(Log.PREDICTIONS) if row["at"] == "round-2"]
    replies = outfold.Solver("run-1").ask_all([row["question"] for row in asked])
    assert [reply["answer"] for reply in replies] == [row["prediction"] for row in asked] != []
    settings = run.config.model_dump() | {"rounds": 3}
    assert outfold.train("run-1/index", "run-1", settings=settings)["checkpoints"][-1] == "round-3"
