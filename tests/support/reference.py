"""The slow, obvious reference: PEFT and transformers, one sequence at a time, in float32 on the CPU."""

from random import Random

import pytest
import torch
from peft import LoraConfig, get_peft_model, set_peft_model_state_dict
from transformers import AutoModelForCausalLM

from outfold.config import EngineSettings
from outfold.engine.adapter import SCALE
from outfold.engine.engine import Engine
from outfold.engine.trace import Choice, Trace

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


def sample(engine, adapter, seeds=range(9), draft=(5, 9, 21), results=0):
    """Three groups of three episodes, each of two turns, with a prefix that they all share."""
    random = Random(0)
    common = [random.randrange(2, 250) for _ in range(15)]
    prompts = [common + [random.randrange(2, 250) for _ in range(size)] for size in (3, 17, 8)]
    groups = [[Trace(list(prompt)) for _ in range(3)] for prompt in prompts]
    traces = [trace for group in groups for trace in group]
    session = engine.session(adapter, groups, None if seeds is None else list(seeds))
    session.generate({index: Steps(CHOICES[: 2 + index // 3], draft) for index in range(9)})
    for index, trace in enumerate(traces):
        trace.ids += common[: 4 + index % 2] + [random.randrange(2, 250) for _ in range(results)]
    session.generate({index: Steps(CHOICES, draft) for index in range(9) if index != 4})
    return groups


def reference_model(name, engine, adapter):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="eager")
    transposed = model.config.model_type == "gpt2"
    lora = LoraConfig(
        r=RANK, lora_alpha=SCALE * RANK, target_modules=list(engine.tuning.layers), fan_in_fan_out=transposed
    )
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


def check_against_reference(name, engine, log_prob_error, gradient_error, size=0.05, results=0):
    adapter = random_adapter(engine, size=size)
    with engine.before_update(adapter):
        groups = sample(engine, adapter, results=results)
    weighted = [[(trace, weight) for trace, weight in zip(group, (1.0, -0.7, 0.0), strict=True)] for group in groups]
    check_traces(name, engine, adapter, weighted, log_prob_error, gradient_error)


def check_traces(name, engine, adapter, weighted, log_prob_error, gradient_error):
    model, loss = reference_model(name, engine, adapter), 0
    for trace, weight in (item for group in weighted for item in group):
        expected = reference_log_probs(model, trace)
        assert [pick.logprob for pick in trace.picks] == pytest.approx(expected.tolist(), abs=log_prob_error)
        loss = loss - weight * expected.mean()
    loss.backward()
    by_name = {key.replace(".default", ""): weight for key, weight in model.named_parameters()}
    learned = (by_name[key] for key in adapter.shapes)  # a layer that is never called has no gradient
    expected = torch.cat([(0 * weight if weight.grad is None else weight.grad).flatten() for weight in learned])
    found_loss, found = engine.gradient(adapter, weighted)
    assert found_loss == pytest.approx(loss.item(), abs=log_prob_error)
    assert (found.cpu() - expected).norm() < gradient_error * expected.norm()
