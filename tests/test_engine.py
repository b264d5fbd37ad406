"""The fast engine against PEFT and transformers, run one sequence at a time."""

from collections import Counter
from random import Random

import pytest
import torch
from peft import LoraConfig, get_peft_model, set_peft_model_state_dict
from support.tiny import ARCHITECTURES, SMOLLM, make_model
from transformers import AutoModelForCausalLM

from outfold.config import EngineSettings
from outfold.engine import gradient, tree
from outfold.engine.adapter import SCALE
from outfold.engine.engine import Engine
from outfold.engine.trace import Choice, Pick, Trace
from outfold.errors import UserError

RANK = 4
CHOICES = [Choice(frozenset([5, 6])), Choice(frozenset([9])), Choice(frozenset(range(20, 60)), temperature=0.5), None]


class Steps:
    """A guide with a fixed series of choices."""

    def __init__(self, choices, draft=()):
        self.choices, self.guess = list(choices), list(draft)

    done = property(lambda self: not self.choices)
    choice = property(lambda self: self.choices[0])

    def advance(self, token):
        self.choices.pop(0)

    def draft(self):
        return self.guess


def make_engine(name, **settings):
    return Engine(name, EngineSettings(**{"dtype": "float32", "lora_rank": RANK} | settings))


def random_adapter(engine, seed=0, size=0.05):
    adapter = engine.new_adapter(seed)
    noise = torch.randn(adapter.weights.shape, generator=torch.Generator().manual_seed(seed))
    adapter.weights += size * noise.to(engine.device)
    return adapter


def sample(engine, adapter, seeds=range(9), draft=(5, 9, 21)):
    """Three groups of three episodes, each of two turns, with a prefix that they all share."""
    random = Random(0)
    common = [random.randrange(2, 250) for _ in range(15)]
    prompts = [common + [random.randrange(2, 250) for _ in range(size)] for size in (3, 17, 8)]
    groups = [[Trace(list(prompt)) for _ in range(3)] for prompt in prompts]
    traces = [trace for group in groups for trace in group]
    session = engine.session(adapter, groups, None if seeds is None else list(seeds))
    session.generate({index: Steps(CHOICES[: 2 + index // 3], draft) for index in range(9)})
    for index, trace in enumerate(traces):
        trace.ids += common[: 4 + index % 2]
    session.generate({index: Steps(CHOICES, draft) for index in range(9) if index != 4})
    return groups


def reference_model(name, engine, adapter):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="eager")
    transposed = model.config.model_type == "gpt2"
    lora = LoraConfig(r=RANK, lora_alpha=SCALE * RANK, target_modules=list(engine.layers), fan_in_fan_out=transposed)
    model = get_peft_model(model, lora).eval()
    assert not set_peft_model_state_dict(model, adapter.named_weights()).unexpected_keys
    return model


def reference_log_probs(model, trace):
    logits = model(input_ids=torch.tensor([trace.ids])).logits[0]
    found = []
    for pick in trace.picks:
        allowed = sorted(pick.choice.ids) if pick.choice else list(range(logits.shape[1]))
        row = logits[pick.position - 1, allowed] / (pick.choice.temperature if pick.choice else 1)
        found.append(row.log_softmax(0)[allowed.index(trace.ids[pick.position])])
    return torch.stack(found)


def check_against_reference(name, engine, log_prob_error, gradient_error, size=0.05):
    adapter = random_adapter(engine, size=size)
    groups = sample(engine, adapter)
    weighted = [[(trace, weight) for trace, weight in zip(group, (1.0, -0.7, 0.0), strict=True)] for group in groups]
    model, loss = reference_model(name, engine, adapter), 0
    for trace, weight in (item for group in weighted for item in group):
        expected = reference_log_probs(model, trace)
        assert [pick.logprob for pick in trace.picks] == pytest.approx(expected.tolist(), abs=log_prob_error)
        loss = loss - weight * expected.mean()
    loss.backward()
    by_name = {key.replace(".default", ""): weight.grad for key, weight in model.named_parameters()}
    expected = torch.cat([by_name[key].flatten() for key in adapter.shapes])
    found_loss, found = engine.gradient(adapter, weighted)
    assert found_loss == pytest.approx(loss.item(), abs=log_prob_error)
    assert (found.cpu() - expected).norm() < gradient_error * expected.norm()


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_log_probs_and_gradients_equal_the_reference(architecture, tmp_path):
    name = make_model(tmp_path, architecture)
    engine = make_engine(name)
    assert engine.shares_prefixes == (architecture not in ("gpt2", "qwen3_5_text"))
    check_against_reference(name, engine, 1e-3, 1e-3)


def test_every_packed_architecture_is_tested():
    assert set(ARCHITECTURES) >= tree.ARCHITECTURES


def test_small_passes_equal_the_reference(tiny_model):
    check_against_reference(tiny_model, make_engine(tiny_model, micro_batch_tokens=7), 1e-3, 1e-3)


@pytest.mark.parametrize(
    ("dtype", "log_prob_error", "gradient_error"), [("float32", 2e-3, 2e-3), ("bfloat16", 0.8, 0.2)]
)
def test_a_real_model_equals_the_reference(dtype, log_prob_error, gradient_error):
    check_against_reference(SMOLLM, make_engine(SMOLLM, dtype=dtype), log_prob_error, gradient_error, size=0.005)


def all_ids(groups):
    return [trace.ids for group in groups for trace in group]


@pytest.mark.parametrize("seeds", [None, range(9)])
def test_drafts_do_not_change_what_is_sampled(tiny_model, seeds):
    engine = make_engine(tiny_model)
    assert all_ids(sample(engine, None, seeds)) == all_ids(sample(engine, None, seeds, draft=()))


def test_samples_follow_the_distribution(tiny_model):
    engine = make_engine(tiny_model)
    traces = [Trace([7, 8, 9]) for _ in range(3000)]
    choice = Choice(frozenset([30, 31, 32, 33]))
    engine.session(None, [traces], range(3000)).generate({index: Steps([choice], [30]) for index in range(3000)})
    logits = AutoModelForCausalLM.from_pretrained(tiny_model)(torch.tensor([[7, 8, 9]])).logits[0, -1, 30:34]
    counts = Counter(trace.ids[-1] for trace in traces)
    assert [counts[token] / 3000 for token in range(30, 34)] == pytest.approx(logits.softmax(0).tolist(), abs=0.03)


def count_tokens(engine):
    counts = []
    engine.body.get_input_embeddings().register_forward_hook(lambda _, inputs, __: counts.append(inputs[0].numel()))
    return counts


def test_nothing_is_computed_twice(tiny_model):
    engine = make_engine(tiny_model)
    counts = count_tokens(engine)
    groups = sample(engine, None, seeds=None, draft=())
    prefixes = {tuple(t.ids[:end]) for group in groups for t in group for end in range(1, t.picks[-1].position + 1)}
    assert sum(counts) == len(prefixes)
    counts.clear()
    engine.gradient(engine.new_adapter(), [[(trace, 1.0) for trace in group] for group in groups])
    assert sum(counts) == len(prefixes)


def test_groups_with_no_advantage_skip_the_update(tiny_model):
    engine = make_engine(tiny_model)
    adapter, groups = random_adapter(engine), sample(engine, None)
    before, counts = adapter.weights.clone(), count_tokens(engine)
    assert not engine.update(adapter, [[(trace, 0.0) for trace in group] for group in groups], 0.1, 1.0).applied
    assert counts == []
    assert torch.equal(adapter.weights, before)


def test_the_right_adapter_version_answers(tiny_model):
    engine = make_engine(tiny_model)
    adapters = [random_adapter(engine, seed, size=0.3) for seed in (1, 2)]
    assert all_ids(sample(engine, adapters[0], None)) != all_ids(sample(engine, adapters[1], None))
    for adapter in adapters * 2:
        trace = sample(engine, adapter)[0][0]
        expected = reference_log_probs(reference_model(tiny_model, engine, adapter), trace)
        assert [pick.logprob for pick in trace.picks] == pytest.approx(expected.tolist(), abs=1e-3)
        assert engine.update(adapter, [[(trace, -1.0)]], 0.1, 1.0).applied


def test_a_nan_gradient_is_dropped(tiny_model):
    engine = make_engine(tiny_model)
    adapter, trace = random_adapter(engine), sample(engine, None)[0][0]
    engine.update(adapter, [[(trace, 1.0)]], 0.1, 1.0)
    before = adapter.serialise(optimiser=True)
    update = engine.update(adapter, [[(trace, float("nan"))]], 0.1, 1.0)
    assert (update.applied, update.dropped) == (False, True)
    assert adapter.serialise(optimiser=True) == before


def test_a_large_vocabulary_never_makes_full_logits(tmp_path, monkeypatch):
    engine = make_engine(make_model(tmp_path, vocab_size=248_000, hidden_size=8))
    sizes, log_probs = [], engine.head.log_probs

    def watched(hidden, choices):
        result = log_probs(hidden, choices)
        sizes.append(result[0].numel())
        return result

    monkeypatch.setattr(engine.head, "log_probs", watched)
    trace = Trace([2 + at % 600 for at in range(4000)], [Pick(at, None, 0.0) for at in range(20, 4000, 20)])
    assert engine.update(engine.new_adapter(), [[(trace, 1.0)]], 0.1, 1.0).applied
    assert max(sizes) <= gradient.HEAD_LOGITS
    assert sum(sizes) == len(trace.picks) * 248_000


def test_short_of_memory_it_shrinks_its_passes_or_says_what_to_change(tiny_model):
    engine = make_engine(tiny_model, micro_batch_tokens=128)
    adapter, weighted = random_adapter(engine), [[(trace, 1.0) for trace in group] for group in sample(engine, None)]
    expected, room = engine.gradient(adapter, weighted)[1], [64]

    def limit(_, inputs):
        if inputs[0].numel() > room[0]:
            raise torch.OutOfMemoryError

    engine.body.get_input_embeddings().register_forward_pre_hook(limit)
    assert torch.allclose(engine.gradient(adapter, weighted)[1], expected, atol=1e-4)
    assert engine.micro_batch_tokens == 64
    room[0] = 4
    with pytest.raises(UserError, match=r"agent\.response_tokens"):
        engine.gradient(adapter, weighted)
    with pytest.raises(UserError, match=r"engine\.rollout_groups"):
        sample(engine, adapter)
