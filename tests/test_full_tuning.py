from copy import deepcopy

import pytest
import torch
from support.reference import make_engine, random_adapter, reference_log_probs, sample
from support.tiny import make_model
from transformers import AutoModelForCausalLM

import outfold
from outfold.config import load_config
from outfold.engine.head import Head
from outfold.runs import Run


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "qwen3_5_text"])
def test_log_probs_and_gradients_equal_the_reference(architecture, tmp_path):
    name = make_model(tmp_path, architecture)
    engine = make_engine(name, tuning="full", micro_batch_tokens=64)
    adapter = random_adapter(engine, size=0.01)
    weighted = [list(zip(group, (1.0, -0.7, 0.0), strict=True)) for group in sample(engine, adapter)]
    model, loss = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="eager"), 0
    assert not model.load_state_dict(adapter.named_weights(), strict=False).unexpected_keys
    for trace, weight in (item for group in weighted for item in group):
        expected = reference_log_probs(model, trace)
        assert [pick.logprob for pick in trace.picks] == pytest.approx(expected.tolist(), abs=1e-3)
        loss = loss - weight * expected.mean()
    loss.backward()
    expected = torch.cat([weight.grad.flatten() for weight in model.parameters()])
    assert (engine.gradient(adapter, weighted)[1] - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5_text"])
def test_a_copy_of_the_model_as_is_made_for_sharding_learns_in_its_own_weights(architecture, tmp_path):
    engine = make_engine(make_model(tmp_path, architecture), tuning="full")
    adapter = random_adapter(engine, size=0.01)
    weighted = [[(trace, 1.0) for trace in group] for group in sample(engine, adapter)]
    expected = engine.gradient(adapter, weighted)[1]
    engine.tuning.learner = deepcopy(engine.tuning.model)
    engine._learning_head = Head(engine.tuning.learner, engine.tokenizer)
    assert (engine.gradient(adapter, weighted)[1] - expected).norm() < 1e-5 * expected.norm()


def test_roles_and_the_base_keep_their_own_weights(tiny_model):
    engine = make_engine(tiny_model, tuning="full")
    first, second = engine.new_adapter(), engine.new_adapter()
    before = sample(engine, None)
    assert engine.update(first, [[(before[0][0], 1.0)]], 0.01, 1.0).applied
    assert sample(engine, first) != before
    assert sample(engine, second) == before == sample(engine, None)


def test_the_rates_suit_full_tuning_unless_they_are_given():
    config = load_config("paper", overrides={"engine.tuning": "full", "proposer.learning_rate": 3e-6})
    assert (config.solver.learning_rate, config.proposer.learning_rate) == (1e-6, 3e-6)


def test_a_run_answers_and_exports_a_whole_model(full_run, tiny_model, tmp_path):
    assert outfold.verify(full_run)["leaks"] == 0
    assert outfold.ask(full_run, "Which bell?")["stop"] == "answered"
    assert outfold.export(full_run, tmp_path)["merged"]
    exported, base = (AutoModelForCausalLM.from_pretrained(folder) for folder in (tmp_path, tiny_model))
    trained = make_engine(tiny_model, tuning="full").new_adapter()
    trained.load(Run(full_run).checkpoint_path("round-1"))
    for name, weight in trained.named_weights().items():
        assert torch.equal(exported.get_parameter(name), weight)
        assert not torch.equal(base.get_parameter(name), weight)
