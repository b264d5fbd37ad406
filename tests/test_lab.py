import json
import re
from collections import Counter
from random import Random

import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from support.tiny import contents, read_log

import outfold
from outfold import UserError
from outfold.cli import summaries
from outfold.laboratory import pretraining
from outfold.laboratory.setting import MODEL, lab_config
from outfold.laboratory.world import WITNESSES, Dials, make_worlds
from outfold.runs import Log, Run
from outfold.runs.opening import fork
from outfold.training.replay import ARMS

SMALL = {
    "rounds": 2,
    "world.sources": 8,
    "world.held_out": 12,
    "proposer.updates": 1,
    "proposer.batch": 24,
    "admission.questions": 32,
    "solver.updates": 2,
    "solver.batch": 8,
}
shares = st.sampled_from([0, 0.5, 1])


@hypothesis_settings(max_examples=20)
@given(st.integers(0, 99), shares, shares, shares)
def test_the_truth_is_what_a_careful_reader_finds(seed, disputed, copies, links):
    world, held_out = make_worlds(Dials(sources=12, disputed=disputed, copies=copies, links=links), seed)

    def read(person, relation):
        text = " ".join(passage.text for passage in world.passages)
        return min(re.findall(rf"(\w+): {person} {relation} (\w+)", text), key=lambda s: WITNESSES.index(s[0]))[1]

    for question in world.questions(1, Random(0)) + world.questions(2, Random(0)):
        found, *relations = question.text.split()[2:]
        for relation in relations:
            found = read(found, relation)
        assert (found,) == question.answers
    assert not {passage.title for passage in world.passages} & {passage.title for passage in held_out.passages}
    assert world.truth("Please tell Nobody colour") is world.truth("Please tell") is None


def test_the_dials_turn():
    plain, full = (make_worlds(Dials(sources=9, disputed=s, copies=s, links=s), 0)[0] for s in (0, 1))
    assert [(len(w.passages), {p.text.count(":") for p in w.passages}) for w in (plain, full)] == [(9, {3}), (18, {8})]
    assert [len(world.questions(2, Random(0))) for world in (plain, full)] == [0, 27]
    assert [len(make_worlds(dials, 0)[1].passages) for dials in (Dials(), Dials(held_out=5))] == [64, 5]


def test_pretraining_makes_a_model_like_the_one_shipped(tmp_path):
    pretraining.pretrain(tmp_path, steps=2)
    for name in ("tokenizer.json", "chat_template.jinja"):
        assert (tmp_path / name).read_bytes() == (MODEL / name).read_bytes()
    assert (tmp_path / "model.safetensors").stat().st_size == (MODEL / "model.safetensors").stat().st_size


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    out = tmp_path_factory.mktemp("lab")
    return out, outfold.lab(out, seeds=[0], replay=True, settings=SMALL)


def test_a_study_reports_every_arm(study):
    result = study[1]
    assert list(result["arms"]) == ["supervised", "coupled", "msv", "crossfit", "msv+crossfit", "default"]
    assert len({arm["heldout"][0]["em"] for arm in result["arms"].values()}) == 1  # one base model
    assert 0.2 < result["arms"]["coupled"]["heldout"][0]["em"] < 0.95  # it has learned, and has more to learn
    assert "msv+crossfit against coupled" in summaries.study(json.loads(json.dumps(result)))


def test_a_study_gives_means_and_paired_gaps_over_seeds(study):
    out = study[0]
    result = outfold.lab(out, arms="coupled,crossfit", seeds="0-1", settings=SMALL)
    each = [outfold.audit(out / f"seed-{seed}" / "crossfit")["rounds"][1]["false_agreement"] for seed in (0, 1)]
    assert result["arms"]["crossfit"]["rounds"][1]["false_agreement"] == pytest.approx(sum(each) / 2)
    for found in result["arms"]["coupled"]["rounds"]:
        assert found["agreement"] - found["solver_truth"] == pytest.approx(
            found["false_agreement"] - found["lost_credit"]
        )
    pair = next(pair for pair in result["comparisons"] if (pair["from"], pair["to"]) == ("coupled", "crossfit"))
    gap = result["arms"]["crossfit"]["heldout_em"] - result["arms"]["coupled"]["heldout_em"]
    assert pair["heldout_em"] == pytest.approx(gap)
    assert "crossfit against coupled" in summaries.study(json.loads(json.dumps(result)))


def test_a_shared_round_gives_what_a_run_of_its_own_would(study, tmp_path):
    settings = {key: value for key, value in SMALL.items() if not key.startswith("world")}
    seed = study[0] / "seed-0"
    outfold.train(seed / "corpus", tmp_path, settings=lab_config(settings, {"method": "crossfit"}).model_dump())
    for log in ("proposals.jsonl", "history.jsonl"):
        assert read_log(tmp_path, log) == read_log(seed / "crossfit", log)
    assert [outfold.verify(seed / arm)["leaks"] > 0 for arm in ("coupled", "crossfit", "default")] == [
        True,
        False,
        False,
    ]


def test_the_default_keeps_all_evidence_in_one_fold_where_the_paper_s_split_crosses(study):
    def crossing(run):
        folds = Run(run).folds
        return [row for row in read_log(run, "episodes.jsonl") if len({folds[s] for s in row["evidence_sources"]}) > 1]

    default, crossfit = (study[0] / "seed-0" / arm for arm in ("default", "crossfit"))
    assert any(len(row["evidence_sources"]) > 1 for row in read_log(default, "episodes.jsonl"))
    assert not crossing(default)
    assert crossing(crossfit)
    assert outfold.verify(crossfit)["crossings"] > 0


def test_a_crossing_is_a_leak_for_the_default(study, tmp_path):
    fork(study[0] / "seed-0" / "crossfit", tmp_path / "run", lab_config({"method": "default"}))
    assert outfold.verify(tmp_path / "run")["leaks"] > 0


def test_the_default_pays_no_difficulty_for_an_unconfirmed_label(study):
    rows = [row for row in read_log(study[0] / "seed-0" / "default", "episodes.jsonl") if row["stage"] == "proposer"]
    unscored = [row["reward"] for row in rows if not row["responses"]]
    assert 0 < max(unscored) <= 0.5 < max(row["reward"] for row in rows)


def test_three_folds_each_score_another(tmp_path):
    outfold.lab(tmp_path, arms="default", seeds=[0], settings=SMALL | {"folds.count": 3, "world.copies": 1})
    run = Run(tmp_path / "seed-0" / "default")
    assert all(run.folds[source] == run.folds[source.removesuffix(" (copy)")] for source in run.folds)
    rows = [row for row in run.rows(Log.EPISODES) if (row["round"], row["stage"]) == (2, "proposer") and row["solver"]]
    assert {(run.folds[row["source"]], row["solver"]) for row in rows} == {
        (fold, f"auxiliary-{(fold + 1) % 3}.1") for fold in range(3)
    }


def test_a_study_resumes_and_refuses_other_settings(study):
    out, _ = study
    before = contents(out / "seed-0" / "coupled")
    assert outfold.lab(out, arms="coupled", seeds=[0], settings=SMALL)["arms"]["coupled"]["heldout"][0]["at"] == "base"
    assert contents(out / "seed-0" / "coupled") == before
    with pytest.raises(UserError, match=r"world\.copies is 1\.0, but was 0\.0"):
        outfold.lab(out, settings=SMALL | {"world.copies": 1})


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"arms": "coupled,crosfit"}, "Unknown arm 'crosfit'"),
        ({"seeds": "9-0"}, "rising ranges"),
        ({"seeds": "0-99999999999"}, "1000 seeds"),
        ({"settings": {"world.source": 3}}, "Did you mean world.sources"),
        ({"settings": {"world.disputed": 2}}, "world.disputed"),
        ({"settings": {"method": "coupled"}}, "cannot be set"),
    ],
)
def test_bad_options_are_named_before_anything_is_written(tmp_path, options, cause):
    with pytest.raises(UserError, match=cause):
        outfold.lab(tmp_path / "lab", **options)
    assert not (tmp_path / "lab").exists()


def test_each_replay_scorer_trained_on_what_its_name_says(study):
    run = Run(study[0] / "seed-0" / "coupled")
    (replay,) = map(Run, (run.folder / "replays").iterdir())
    rows, history = read_log(replay.folder, "episodes.jsonl"), replay.history()
    by_arm = {arm: [row for row in rows if row["stage"] == arm] for arm in ARMS}
    seen = {arm: {history.has_trained_on(r["solver"], r["source"]) for r in by_arm[arm]} for arm in ARMS}
    assert [arm for arm in ARMS if True not in seen[arm]] == [
        "untrained",
        "by_source",
        "by_source_half",
        "by_source_msv",
    ]
    banks = {arm: Counter((row["question"], row["label"]) for row in by_arm[arm]) for arm in ARMS}
    assert all(banks[arm] == banks["coupled"] for arm in ARMS if "msv" not in arm)
    assert banks["coupled_msv"] == banks["by_source_msv"]
    taught = {(row["stage"], row["question"]) for row in rows if row["trained"]}
    assert not any((row["solver"].rpartition(".")[0], row["question"]) in taught for row in by_arm["by_question"])
    assert [{row["solver"].rpartition(".")[2] for row in by_arm[arm]} for arm in ("by_source_half", "by_source")] == [
        {"2"},
        {"4"},
    ]
    assert "by_source_half" in summaries.replay(outfold.replay(run.folder))


def test_a_supervised_run_has_nothing_to_replay(study):
    with pytest.raises(UserError, match="no questions to replay"):
        outfold.replay(study[0] / "seed-0" / "supervised")
