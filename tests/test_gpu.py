"""What only a GPU does. Without one, recordings are played by a stand-in that repeats their operators."""

import gc
import weakref

import pytest
import torch
from support.reference import Steps, make_engine, random_adapter, reference_log_probs, reference_model
from support.tape import Taping
from support.tiny import make_model
from transformers import AutoModelForCausalLM

from outfold.engine import graphs, lean, tree, tree_cache
from outfold.engine.trace import Trace


def recording_engine(model, monkeypatch):
    """An engine that records, and the recordings that it plays."""
    engine, played, play = make_engine(model), [], graphs.Recording.__call__
    engine.recorder = engine.recorder or Taping()
    monkeypatch.setattr(graphs.Recording, "__call__", lambda *given: played.append(given[0].replay) or play(*given))
    return engine, played


def long_turns(engine, adapter, seeds):
    """Groups of unequal size, whose episodes end at different times. Two groups have the same prompt."""
    prompts = [[7, 8, 9], [7, 8, 30, 31, 32], [5, 6], [7, 8, 9]]
    groups = [[Trace(list(prompt)) for _ in range(size)] for prompt, size in zip(prompts, (3, 1, 2, 1), strict=True)]
    traces = [trace for group in groups for trace in group]
    session = engine.session(adapter, groups, seeds)
    session.generate({at: Steps([None] * length) for at, length in enumerate((5, 30, 18, 9, 25, 2, 7))})
    for trace in traces:
        trace.ids += range(40, 60)
    session.generate({at: Steps([None] * 12) for at in (0, 2, 5)})
    return traces


@pytest.mark.parametrize("architecture", sorted(tree.ARCHITECTURES))
def test_recorded_passes_equal_the_reference(architecture, tmp_path, monkeypatch):
    monkeypatch.setattr(tree_cache, "RECORDED_STEPS", 4)
    monkeypatch.setattr(tree_cache, "RECORDED_ROWS", 2)
    model = make_model(tmp_path, architecture)
    engine, played = recording_engine(model, monkeypatch)
    for seed, seeds in enumerate([range(7), None]):
        adapter = random_adapter(engine, seed)
        reference = reference_model(model, engine, adapter)
        for trace in long_turns(engine, adapter, seeds):
            expected = reference_log_probs(reference, trace).tolist()
            assert [pick.logprob for pick in trace.picks] == pytest.approx(expected, abs=1e-3)
    assert len(played) > 50
    assert 2 < len(set(played)) < 15


@pytest.mark.parametrize("architecture", sorted(tree.ARCHITECTURES))
def test_fused_norms_change_no_output(architecture, tmp_path):
    model, ids = AutoModelForCausalLM.from_pretrained(make_model(tmp_path, architecture)), torch.tensor([[7, 8, 9]])
    for weight in model.parameters():
        weight.data += torch.randn_like(weight) / 10  # norms start with equal weights, which would hide a mistake
    expected, names = model(ids).logits, list(model.state_dict())
    lean.replace_norms(model.base_model)
    assert torch.allclose(model(ids).logits, expected, atol=1e-4)
    assert list(model.state_dict()) == names
    assert isinstance(model.base_model.norm, torch.nn.RMSNorm) == (architecture not in ("gemma3_text", "qwen3_5_text"))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_recordings_keep_no_memory_from_session_to_session(tiny_model):
    engine, reserved = make_engine(tiny_model), []
    gc.disable()
    try:
        for _ in range(8):
            session = engine.session(None, [[Trace([7, 8, 9])]], None)
            session.generate({0: Steps([None] * 10)})
            assert session.cache.recording
            keys = weakref.ref(session.cache.layers[0])
            del session
            assert keys() is None
            reserved.append(torch.cuda.memory_reserved())
    finally:
        gc.enable()
    assert reserved[-1] == reserved[2]
