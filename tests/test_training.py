import json

import pytest
from support.scripted import ScriptedEngine
from support.tiny import HANDBOOK, SETTINGS, make_model, make_tokenizer, read_log
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import outfold
from outfold import Outage, UserError
from outfold.config import PRESETS, Config, flatten, load_config, override, parse_override
from outfold.retrieval import Index
from outfold.runs import Run
from outfold.training import admission
from outfold.training.seeding import Seeding
from outfold.training.trial import choose_decoding


def stages(run):
    return list(dict.fromkeys((step["round"], step["stage"]) for step in read_log(run, "steps.jsonl")))


def test_a_round_has_every_stage_and_auxiliaries_stop_when_unneeded(tiny_run):
    round_stages = ["proposer", "admission", "admitted", "solver", "checkpoint", "score"]
    assert [stage for number, stage in stages(tiny_run) if number == 1] == [*round_stages, "auxiliary-0", "auxiliary-1"]
    assert [stage for number, stage in stages(tiny_run) if number == 2] == round_stages


def test_the_proposer_and_solver_really_train(tiny_run):
    run = Run(tiny_run)
    assert all(any(result["applied"] for result in run.results(stage)) for stage in ("warm", "proposer", "solver"))
    assert len({run.checkpoint_path(name).read_bytes() for name in ("warm", "round-1", "round-2")}) == 3
    assert all(0 <= result["no_advantage"] <= result["groups"] for result in run.results("solver"))


def test_the_log_holds_what_an_audit_needs(tiny_run):
    rows, folds = read_log(tiny_run, "episodes.jsonl"), Run(tiny_run).folds
    assert {row["hops"] for row in rows} == {1, 2}
    for row in rows:
        assert row["source"] in folds
        assert row["source"] == row["evidence_sources"][0]
        assert row["label"] in row["evidence"]
        assert len(row["responses"]) == (5 if row["solver"] else 0)


def test_no_question_is_admitted_twice_or_trained_on_from_the_probe(tiny_run):
    admitted = [row for row in read_log(tiny_run, "proposals.jsonl") if row["verdict"] == "admitted"]
    assert len({row["question"] for row in admitted}) == len(admitted)
    probe = {row["source"] for row in admitted if row["stage"] == "probe"}  # here a source is one sentence
    assert probe
    assert not probe & {row["source"] for row in read_log(tiny_run, "episodes.jsonl")}


def test_the_result_calls_the_probe_agreement(train_tiny, tmp_path):
    questions = tmp_path / "questions.csv"
    questions.write_text("question,answer\n" + "".join(f"{letter}?,the\n" for letter in "ABCDEFG"))
    result = train_tiny(tmp_path / "run", questions=questions, settings={"rounds": 1, "engine.rollout_groups": 4})
    assert {name: found["count"] for name, found in result["questions"]["checkpoints"].items()} == dict.fromkeys(
        ["base", "warm", "round-1"], 7
    )
    assert [(pair["from"], pair["to"]) for pair in result["questions"]["comparisons"]] == [
        ("base", "round-1"),
        ("warm", "round-1"),
    ]
    assert set(result["probe"]["checkpoints"]["round-1"]) == {"count", "agreement", "interval"}
    trained = {row["question"] for row in read_log(tmp_path / "run", "episodes.jsonl")}
    assert not trained & {f"{letter}?" for letter in "ABCDEFG"}


def test_supervised_training_learns_its_labels(train_tiny, tmp_path):
    questions = tmp_path / "questions.jsonl"
    questions.write_text("".join(json.dumps({"question": f"{letter}", "answer": "no"}) + "\n" for letter in "BCDEFG"))
    settings = {"rounds": 1, "solver.updates": 10, "solver.batch": 6, "warm.updates": 0, "solver.learning_rate": 0.02}
    result = train_tiny(tmp_path / "run", method="supervised", questions=questions, settings=settings)
    earned = [step["reward"] for step in Run(tmp_path / "run").results("solver")]
    assert earned[0] < 0.4 < 0.7 < earned[-1]
    assert result["questions"] is None
    assert (1, "proposer") not in stages(tmp_path / "run")


@pytest.mark.parametrize("method", ["crossfit", "coupled"])
def test_msv_runs_with_either_loop(train_tiny, tmp_path, method):
    result = train_tiny(
        tmp_path, method=method, msv=True, settings={"rounds": 1, "admission.questions": 4, "admission.attempts": 20}
    )
    verdicts = result["admission"][0]["verdicts"]
    assert verdicts["admitted"] >= 1
    assert verdicts.get("msv_no_majority", 0) + verdicts.get("msv_disagreement", 0) >= 1


def test_admitting_nothing_stops_with_counts(train_tiny, tmp_path):
    settings = {"agent.decoding": "free", "agent.turn_tokens": 4, "admission.attempts": 2}
    with pytest.raises(UserError, match="Round 1 admitted no question: 20 malformed"):
        train_tiny(tmp_path, settings=settings)


def test_an_empty_fold_stops_with_counts(train_tiny, tiny_run, tmp_path, monkeypatch):
    folds = Run(tiny_run).folds

    def fault(proposal, strict):
        return admission.Verdict.BAD_LENGTH if folds[proposal.task.seed.source] else None

    monkeypatch.setattr(admission, "fault", fault)
    with pytest.raises(UserError, match=r"no question from fold 1: \d+ bad length"):
        train_tiny(tmp_path)


def test_an_outage_is_never_a_reward_and_the_run_resumes(train_tiny, tiny_run, tmp_path, monkeypatch):
    search = Index.search

    def failing(self, queries, k):
        if self.folder.parent == tmp_path and (tmp_path / "episodes.jsonl").exists():
            raise ConnectionError("down")
        return search(self, queries, k)

    with monkeypatch.context() as patch:
        patch.setattr(Index, "search", failing)
        with pytest.raises(Outage, match="down"):
            train_tiny(tmp_path)
    train_tiny(tmp_path)
    assert read_log(tmp_path, "episodes.jsonl") == read_log(tiny_run, "episodes.jsonl")


def test_a_recurrent_model_runs_a_round_on_the_plain_path(train_tiny, tmp_path):
    said = []
    progress = type("Listener", (outfold.Progress,), {"say": lambda _, message: said.append(message)})()
    model = make_model(tmp_path / "model", "lfm2")
    settings = {"rounds": 1, "warm.updates": 0, "probe_questions": 0, "admission.questions": 4, "solver.updates": 1}
    assert (
        train_tiny(tmp_path / "run", model=model, settings=settings, progress=progress)["checkpoints"][-1] == "round-1"
    )
    assert any("plain, slower path" in message for message in said)


def test_a_warm_start_can_be_taken_from_another_run(train_tiny, tiny_run, tmp_path):
    train_tiny(tmp_path / "run", settings={"warm.reuse": str(tiny_run), "rounds": 1})
    for name in ("warm", "round-1"):
        assert (
            Run(tmp_path / "run").checkpoint_path(name).read_bytes() == Run(tiny_run).checkpoint_path(name).read_bytes()
        )
    with pytest.raises(UserError, match="The model differs"):
        train_tiny(
            tmp_path / "no", model=make_model(tmp_path / "other", seed=1), settings={"warm.reuse": str(tiny_run)}
        )


def test_tensorboard_has_each_step_once_after_a_resume(train_tiny, tmp_path):
    for rounds in (1, 2):
        train_tiny(tmp_path, settings={"rounds": rounds, "tensorboard": True})
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    rewards = [result["reward"] for result in Run(tmp_path).results("solver")]
    assert [event.value for event in events.Scalars("solver/reward")] == pytest.approx(rewards)
    assert {tag for tag in events.Tags()["scalars"] if "probe/" in tag} >= {"probe/agreement"}


def test_a_dry_run_forecasts_and_saves_nothing(train_tiny, tmp_path):
    result = train_tiny(tmp_path / "run", dry_run=True)
    assert list(tmp_path.iterdir()) == []
    assert (result["sources"], result["fold_sizes"], len(result["samples"])) == (
        16,
        [8, 8],
        min(5, result["verdicts"]["admitted"]),
    )
    assert result["admission_rate"] == result["verdicts"]["admitted"] / sum(result["verdicts"].values())
    assert min(result["seconds"], result["memory_bytes"]) > 0


@pytest.mark.parametrize(
    ("turns", "decoding"),
    [
        (["<search>siege</search>"] * 2 + ["<question>When?</question><answer>1742</answer>"], "free"),
        (["<think>Hmm.</think>I would rather not."], "guided"),
        (["Once upon a time"], "guided"),
    ],
)
def test_the_trial_frees_only_a_model_that_follows_the_protocol(turns, decoding):
    assert choose_decoding(ScriptedEngine(make_tokenizer(), turns), Config())["decoding"] == decoding


def test_seeds_cover_the_corpus_and_avoid_the_probe(tmp_path):
    outfold.index(HANDBOOK, tmp_path)
    index = Index(tmp_path)
    seeding = Seeding(index, Config(), dict.fromkeys(index.sources(), 0))
    tasks, draws = seeding.draw("admission", 0, 6 * len(index))
    first, middle = seeding.draw("admission", 0, 10)
    assert first + seeding.draw("admission", middle, 6 * len(index) - 10)[0] == tasks
    assert seeding.probe
    assert not {task.seed for task in seeding.probe} & {task.seed for task in tasks}
    seen = " ".join(task.seed.text for task in tasks + seeding.probe).split()
    assert set(seen) == {word for passage in index for word in passage.text.split()}
    assert draws > len(tasks)


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_loads(preset):
    assert load_config(preset).rounds == (2 if preset in ("smoke", "quick") else 3)


def test_the_recipe_loads():
    config = load_config("paper", HANDBOOK.parent / "paper.toml")
    assert (config.method, config.engine.tuning, config.solver.learning_rate) == ("crossfit", "full", 1e-6)


def test_the_docs_give_each_default():
    page = (HANDBOOK.parents[1] / "docs" / "settings.md").read_text()
    for key, value in flatten(Config().model_dump()):
        if "." in key and not key.endswith("_column"):
            assert f"| `{key}` | {json.dumps(value).replace(chr(34), '`')} |" in page


def test_settings_apply_in_order(tmp_path):
    (tmp_path / "c.toml").write_text("\ufeffseed = 3\r\n[solver]\r\nupdates = 7\r\nbatch = 9\r\n")
    overrides = dict(map(parse_override, ["solver.batch = 2", "proposer.hop_weights=[1, 1, 0, 0]"]))
    config = load_config("smoke", tmp_path / "c.toml", overrides)
    assert (config.rounds, config.seed, config.solver.updates, config.solver.batch) == (2, 3, 7, 2)
    assert config.proposer.hop_weights == (1, 1, 0, 0)
    assert override(config, SETTINGS).warm.updates == 2
