"""The fast engine against PEFT and transformers, run one sequence at a time."""

import gc
import threading
import weakref
from collections import Counter

import psutil
import pytest
import torch
from support.reference import (
    Steps,
    check_against_reference,
    check_traces,
    make_engine,
    random_adapter,
    reference_log_probs,
    reference_model,
    sample,
)
from support.tiny import ARCHITECTURES, SMOLLM, make_model
from transformers import AutoModelForCausalLM

from outfold.engine import forest, gradient, lora, memory, sparse_attention, tree, tree_cache
from outfold.engine.forest import Forest
from outfold.engine.trace import Choice, Pick, Trace
from outfold.errors import UserError


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_log_probs_and_gradients_equal_the_reference(architecture, tmp_path):
    name = make_model(tmp_path, architecture)
    model = AutoModelForCausalLM.from_pretrained(name)
    for weight in model.parameters():
        weight.data += torch.randn_like(weight) / 10  # norms and biases start all alike, which would hide a mistake
    model.save_pretrained(name)
    engine = make_engine(name)
    assert engine.shares_prefixes == (architecture not in ("gpt2", "lfm2"))
    check_against_reference(name, engine, 1e-3, 1e-3)


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("llama", {"sliding_window": 5}),  # a stray setting, which Llama ignores
        ("qwen3", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1, "attention_bias": True}),
        ("qwen2", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 100.0}}),
    ],
)
def test_other_windows_and_rotations_equal_the_reference(architecture, changes, tmp_path):
    model = make_model(tmp_path, architecture, **changes)
    check_against_reference(model, make_engine(model), 1e-3, 1e-3)


def test_every_packed_architecture_is_tested():
    assert set(ARCHITECTURES) >= tree.ARCHITECTURES


@pytest.mark.parametrize("architecture", ["llama", "mistral"])
def test_long_rows_in_pieces_equal_the_reference(architecture, tmp_path, monkeypatch):
    monkeypatch.setattr(forest, "CALL_COST", {"cpu": 100, "cuda": 100})
    model, blocks, found = make_model(tmp_path, architecture), Forest.blocks, []
    monkeypatch.setattr(Forest, "blocks", lambda *given: [found.append(block) or block for block in blocks(*given)])
    check_against_reference(model, make_engine(model), 1e-4, 1e-4, results=60)
    assert any(block.columns is not None for block in found)


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "qwen3_5_text"])
def test_small_passes_equal_the_reference(architecture, tmp_path):
    model = make_model(tmp_path, architecture)
    check_against_reference(model, make_engine(model, micro_batch_tokens=7), 1e-3, 1e-3)


@pytest.mark.parametrize("architecture", ["llama", "mistral", "qwen3_5_text"])
@pytest.mark.parametrize("remedy", ["rows of their own", "sparse attention"])
def test_episodes_that_diverge_equal_the_reference(architecture, remedy, tmp_path, monkeypatch):
    separates, visits, visit = remedy == "rows of their own", [], sparse_attention.SparseAttention.__call__
    monkeypatch.setattr(tree_cache, "FEEDS_BEFORE_SEPARATING", 8)
    monkeypatch.setattr(sparse_attention, "FEWEST_COLUMNS", 10**6 if separates else 0)
    monkeypatch.setattr(
        sparse_attention.SparseAttention, "__call__", lambda *a, **k: visits.append(1) or visit(*a, **k)
    )
    monkeypatch.setattr(lora, "LANE_WEIGHTS", 0)  # so that the update reuses what either gave
    model = make_model(tmp_path, architecture)
    engine = make_engine(model, device="cpu", reuse_gib=0.01)
    adapter, groups = random_adapter(engine), [[Trace([7, 8, last]) for _ in range(6)] for last in (9, 10)]
    with engine.before_update(adapter):
        session = engine.session(adapter, groups, [0, *range(11)])  # two stay alike, and so go on sharing their nodes
    session.cache.separates = separates  # as in bfloat16, whose rounding would hide a mistake
    session.generate({index: Steps([None] * (3 if index == 4 else 45), [5]) for index in range(12)})
    assert (len(session.cache.forest.row_nodes), len(visits) > 20) == ((12, False) if separates else (2, True))
    for trace in session.traces:
        trace.ids += [11, 12, 13]
    session.generate({index: Steps([None, None]) for index in range(12)})
    check_traces(model, engine, adapter, [[(trace, 1.0) for trace in group] for group in groups], 1e-3, 1e-3)


@pytest.mark.parametrize(("dtype", "rollouts", "rows"), [("float32", 16, 1), ("float32", 17, 17), ("bfloat16", 16, 16)])
def test_episodes_get_rows_of_their_own_where_attention_cannot_be_sparse(tiny_model, dtype, rollouts, rows):
    engine = make_engine(tiny_model, device="cpu", dtype=dtype)
    session = engine.session(None, [[Trace([7, 8, 9]) for _ in range(rollouts)]], range(rollouts))
    session.generate({index: Steps([None] * 70) for index in range(rollouts)})
    assert len(session.cache.forest.row_nodes) == rows


@pytest.mark.parametrize("architecture", ["gpt2", "lfm2"])
def test_a_plain_cache_that_grows_and_loses_rows_equals_the_reference(architecture, tmp_path):
    model = make_model(tmp_path, architecture)
    engine, traces = make_engine(model), [Trace([7, 8, 9]), Trace([7, 8, 9]), Trace([5, 6])]
    adapter = random_adapter(engine)
    guides = {index: Steps([None] * length) for index, length in enumerate((5, 90, 50))}
    engine.session(adapter, [traces], range(3)).generate(guides)
    reference = reference_model(model, engine, adapter)
    for trace in traces:
        expected = reference_log_probs(reference, trace).tolist()
        assert [pick.logprob for pick in trace.picks] == pytest.approx(expected, abs=1e-3)


def test_plain_prompts_read_in_slices_equal_the_reference(tmp_path):
    model = make_model(tmp_path, "gpt2")
    engine = make_engine(model, micro_batch_tokens=20)
    check_against_reference(model, engine, 1e-3, 1e-3, results=30)
    counts = count_tokens(engine)
    sample(engine, None, results=30)
    assert max(counts) <= 24


@pytest.mark.parametrize(
    ("dtype", "log_prob_error", "gradient_error"), [("float32", 2e-3, 2e-3), ("bfloat16", 0.8, 0.2)]
)
def test_a_real_model_equals_the_reference(dtype, log_prob_error, gradient_error):
    engine = make_engine(SMOLLM, dtype=dtype, reuse_gib=0.035)  # so that some products are reused, and some are not
    check_against_reference(SMOLLM, engine, log_prob_error, gradient_error, size=0.005)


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


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5_text"])
def test_nothing_is_computed_twice(architecture, tmp_path):
    engine = make_engine(make_model(tmp_path, architecture))
    counts = count_tokens(engine)
    groups = sample(engine, None, seeds=None, draft=())
    prefixes = {tuple(t.ids[:end]) for group in groups for t in group for end in range(1, t.picks[-1].position + 1)}
    assert sum(counts) == len(prefixes)
    counts.clear()
    engine.gradient(engine.new_adapter(), [[(trace, 1.0) for trace in group] for group in groups])
    assert sum(counts) == len(prefixes)


def test_micro_batches_compute_their_common_start_once(tiny_model):
    engine = make_engine(tiny_model, micro_batch_tokens=20)
    start = list(range(100, 120))
    traces = [Trace([*start, *range(first, first + 15)], [Pick(34, None, 0.0)]) for first in (10, 30, 50)]
    counts = count_tokens(engine)
    engine.gradient(engine.new_adapter(), [[(trace, 1.0)] for trace in traces])
    assert counts == [20, 14, 14, 14]


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "qwen3_5_text"])
def test_lanes_equal_the_reference_and_repeat_exactly(architecture, tmp_path, monkeypatch, two_threads):
    monkeypatch.setattr(lora, "LANE_WEIGHTS", 0)
    monkeypatch.setattr(tree_cache, "LANE_TOKENS", 2)
    model = make_model(tmp_path, architecture)
    engine, threads = make_engine(model, device="cpu", micro_batch_tokens=80), set()
    engine.body.register_forward_hook(lambda *_: threads.add(threading.get_ident()))
    check_against_reference(model, engine, 1e-3, 1e-3)
    assert len(threads) > 1
    adapter, weighted = random_adapter(engine), [[(trace, 1.0) for trace in group] for group in sample(engine, None)]
    first, *others = (engine.gradient(adapter, weighted)[1] for _ in range(4))
    assert all(torch.equal(first, other) for other in others)
    assert torch.get_num_threads() == 2


def test_a_lane_that_fails_ends_the_others(tiny_model, monkeypatch, two_threads):
    monkeypatch.setattr(lora, "LANE_WEIGHTS", 0)
    monkeypatch.setattr(tree_cache, "LANE_TOKENS", 2)
    engine = make_engine(tiny_model, device="cpu", micro_batch_tokens=16)

    def fail_the_first(_, inputs):
        if inputs[0][0, 0] == 7:
            raise torch.OutOfMemoryError

    engine.body.get_input_embeddings().register_forward_pre_hook(fail_the_first)
    with pytest.raises(UserError, match="Out of memory sampling"):
        engine.session(None, [[Trace(list(range(7, 70)))]], None).generate({0: Steps([None])})
    assert torch.get_num_threads() == 2


def test_a_finished_session_frees_its_cache_without_the_collector(tiny_model):
    gc.disable()
    try:
        session = make_engine(tiny_model).session(None, [[Trace([7, 8, 9])]], None)
        session.generate({0: Steps([None, None])})
        keys = weakref.ref(session.cache.layers[0])
        del session
        assert keys() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5_text", "gpt2"])
def test_a_dropped_engine_frees_its_weights_without_the_collector(architecture, tmp_path):
    model = make_model(tmp_path, architecture)
    gc.disable()
    try:
        engine = make_engine(model)
        adapter = random_adapter(engine)
        engine.update(adapter, [[(trace, 1.0) for trace in group] for group in sample(engine, adapter)], 0.1, 1.0)
        parts = list(map(weakref.ref, [*engine.body.modules(), *engine.body.parameters()]))
        del engine
        assert not [part() for part in parts if part() is not None]
    finally:
        gc.enable()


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
    engine = make_engine(make_model(tmp_path, vocab_size=248_000, hidden_size=8), device="cpu")
    sizes, log_probs = [], engine.head.log_probs

    def watched(hidden, choices):
        result = log_probs(hidden, choices)
        sizes.append(result[0].numel())
        return result

    monkeypatch.setattr(engine.head, "log_probs", watched)
    trace = Trace([2 + at % 600 for at in range(4000)], [Pick(at, None, 0.0) for at in range(20, 4000, 20)])
    assert engine.update(engine.new_adapter(), [[(trace, 1.0)]], 0.1, 1.0).applied
    assert max(sizes) <= gradient.HEAD_LOGITS["cpu"]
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
    with pytest.raises(UserError, match=r"engine\.micro_batch_tokens"):
        sample(engine, adapter)


def test_short_of_memory_it_parts_even_episodes_that_share_much(tiny_model):
    engine, start = make_engine(tiny_model), [2 + at % 200 for at in range(300)]
    group = [(Trace([*start, *[tail] * 201], [Pick(500, None, 0.0)]), 1.0) for tail in (10, 20, 30)]
    adapter = random_adapter(engine)
    expected = engine.gradient(adapter, [group])[1]

    def hold_one_episode(_, inputs):
        if inputs[0].numel() > 300:  # their common start is a pass of its own
            raise torch.OutOfMemoryError

    engine.body.get_input_embeddings().register_forward_pre_hook(hold_one_episode)
    assert torch.allclose(engine.gradient(adapter, [group])[1], expected, atol=1e-4)


@pytest.mark.skipif(not memory.IS_GLIBC, reason="only glibc is told to keep freed memory")
def test_freed_memory_past_the_limit_is_given_back_within_a_pass(tiny_model, monkeypatch):
    monkeypatch.setattr(memory, "SPARE_BYTES", 0)
    monkeypatch.setattr(memory, "CHECK_SECONDS", 0)
    engine, resident, size = make_engine(tiny_model, device="cpu"), [], 2**28
    first, last = engine.body.layers[0], engine.body.layers[-1]

    def note(*_):
        resident.append(psutil.Process().memory_info().rss)

    first.register_forward_hook(lambda *_: note(torch.ones(size, dtype=torch.uint8)))
    last.register_forward_hook(note)
    engine.gradient(engine.new_adapter(), [[(Trace([1, 2, 3], [Pick(2, None, 0.0)]), 1.0)]])
    assert resident[0] - resident[1] > size / 2
