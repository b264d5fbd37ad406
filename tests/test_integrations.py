import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from safetensors.numpy import load_file
from support.tiny import HANDBOOK

import outfold
from outfold import UserError
from outfold.integrations import CrossFit, Leak, Proposal, proposer_reward
from outfold.laboratory.setting import MODEL


def respond(scorer, questions):
    return [["x", "x", scorer, "y", "y"] for _ in questions]


def test_scores_come_from_the_other_fold_and_can_be_audited(tmp_path):
    crossfit = CrossFit({"a": 0, "b": 1}, log=tmp_path / "log.jsonl")
    crossfit.trained(0, "zero", ["a"])
    proposals = [Proposal("a", "Q?", "x", reference="y"), Proposal("b", "R?", "zero", reference="zero")]
    assert crossfit.score(proposals, respond) == [0.75, 1.0]
    rows = [json.loads(line) for line in (tmp_path / "log.jsonl").read_text().splitlines()]
    assert [row["solver"] for row in rows] == ["base", "zero"]
    assert outfold.audit(tmp_path / "log.jsonl", judge="gold")["rounds"][0]["false_agreement"] == 0.2


def test_a_leak_is_refused_also_through_a_parent():
    crossfit = CrossFit({"a": 0, "b": 1, "c": 2})
    crossfit.trained(0, "zero", ["a"])
    crossfit.trained(1, "one", ["b"], parent="zero")
    assert [crossfit.scorer_of(source) for source in "bc"] == ["base", "zero"]
    with pytest.raises(Leak):
        crossfit.score([Proposal("a", "Q?", "x")], respond)


def test_copies_and_keys_share_a_fold():
    texts = {path.name: path.read_text() for path in sorted(HANDBOOK.iterdir())[:8]}
    first, second, third = list(texts)[:3]
    for seed in range(5):
        folds = CrossFit.from_texts(texts | {"copy": texts[first]}, keys={second: "k", third: "k"}, seed=seed).folds
        assert (folds["copy"], folds[second]) == (folds[first], folds[third])


def test_mistakes_are_named():
    crossfit = CrossFit({"a": 0, "b": 1})
    with pytest.raises(UserError, match="'c' is in no fold"):
        crossfit.by_fold("abc", str)
    with pytest.raises(UserError, match="list of two or more"):
        crossfit.score([Proposal("a", "Q?", "x")], lambda *_: ["one answer"])
    with pytest.raises(UserError, match="two folds"):
        CrossFit({"a": 0, "b": 2})


def test_the_trl_reward_pays_only_well_formed_proposals():
    good = "<question>Q?</question><answer>x</answer>"
    completions = [
        good,
        [{"role": "assistant", "content": good}],
        "x",
        "<question>Is it x?</question><answer>x</answer>",
    ]
    reward = proposer_reward(CrossFit({"a": 0, "b": 1}), respond)
    assert reward(completions, source="abab", trainer_state=SimpleNamespace(global_step=0)) == [1.25, 1.25, 0, 0]


def test_it_needs_no_torch():
    check = "import sys, outfold.integrations; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], check=False).returncode == 0


def test_the_trl_example_trains_and_is_audited(tmp_path):
    script = Path(__file__).parents[1] / "examples" / "trl_crossfit.py"
    done = subprocess.run([sys.executable, script, tmp_path / "out", "1"], capture_output=True, text=True, check=True)
    assert "Round 2: false agreement" in done.stdout
    before, after = (load_file(folder / "model.safetensors") for folder in (MODEL, tmp_path / "out" / "proposer"))
    assert any((before[name] != after[name]).any() for name in before)
    rows = [json.loads(line) for line in (tmp_path / "out" / "log.jsonl").read_text().splitlines()]
    assert {row["solver"] for row in rows if row["round"] == 2} == {"fold-0", "fold-1"}
