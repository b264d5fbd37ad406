"""An update that reuses the sampler's products, against the reference and against one that reuses none."""

import weakref

import psutil
import pytest
import torch
from support.reference import Steps, check_against_reference, make_engine, random_adapter, sample
from support.scripted import Always
from support.tiny import make_model

from outfold.agents.episode import Solve
from outfold.agents.rollout import Agent
from outfold.config import AgentSettings, ProposerSettings
from outfold.engine import attention, forest, lora, tree, tree_cache
from outfold.engine.engine import Engine
from outfold.engine.matrices import Matrix
from outfold.engine.products import widths_of
from outfold.engine.trace import Trace
from outfold.runs import Run
from outfold.training import ranks


@pytest.fixture(autouse=True)
def tiny_models_count_as_large(monkeypatch):
    monkeypatch.setattr(lora, "LANE_WEIGHTS", 0)
    monkeypatch.setattr(tree_cache, "LANE_TOKENS", 2)


@pytest.fixture
def multiplied(monkeypatch):
    """Gives the rows that an engine's first layer multiplies from now on."""

    def watch(engine):
        rows, first, call = [], engine.body.layers[0].mlp.up_proj.matrix, Matrix.__call__

        def watched(matrix, inputs):
            rows.extend([len(inputs)] * (matrix is first))
            return call(matrix, inputs)

        monkeypatch.setattr(Matrix, "__call__", watched)
        return rows

    return watch


def reusing(model, **settings):
    return make_engine(model, device="cpu", reuse_gib=0.01, **settings)


def weigh(groups):
    return [[(trace, 1.0 - at) for at, trace in enumerate(group)] for group in groups]


def assert_as_without_reuse(model, engine, adapter, groups):
    found = engine.gradient(adapter, weigh(groups))[1]
    expected = make_engine(model, device="cpu").gradient(adapter, weigh(groups))[1]
    assert (found - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("architecture", sorted(tree.ARCHITECTURES))
def test_it_equals_the_reference_and_multiplies_nothing_forwards(architecture, tmp_path, multiplied, monkeypatch):
    monkeypatch.setattr(attention, "_softmax_attention", None)  # what attends when nothing is kept or recalled
    model = make_model(tmp_path, architecture)
    engine = reusing(model, micro_batch_tokens=40)
    rows = multiplied(engine)  # sampling uses a merged copy of the layer
    check_against_reference(model, engine, 1e-3, 1e-3, results=5)
    assert rows == []


@pytest.mark.parametrize("kept", [0, 1, 40, 100])
@pytest.mark.parametrize("call_cost", [10, 3000])  # so rows attend in pieces, or all in one padded block
def test_only_tokens_that_did_not_fit_are_multiplied(tiny_model, kept, call_cost, multiplied, monkeypatch):
    monkeypatch.setitem(forest.CALL_COST, "cpu", call_cost)
    none = make_engine(tiny_model, device="cpu")
    row_bytes = 4 * sum(widths_of(none.body, none.dtype).values())
    some = make_engine(tiny_model, device="cpu", reuse_gib=(kept + 0.5) * row_bytes / 2**30)
    rows = [multiplied(engine) for engine in (none, some)]
    for engine in (none, some):
        check_against_reference(tiny_model, engine, 1e-3, 1e-3)
    assert 0 < sum(rows[1]) <= sum(rows[0]) - kept // 2


def test_sharp_attention_does_not_overflow_in_a_padded_block(tiny_model):
    engine = reusing(tiny_model)
    adapter = random_adapter(engine)
    for name, weight in adapter.named_weights().items():
        weight *= 100 if "q_proj" in name else 1
    groups = [[Trace(list(range(10 * size, 11 * size)))] for size in range(9, 2, -1)]
    with engine.before_update(adapter):
        engine.session(adapter, groups, list(range(7))).generate({index: Steps([None]) for index in range(7)})
    assert_as_without_reuse(tiny_model, engine, adapter, groups)


def test_several_sessions_share_the_table(tiny_model, multiplied):
    engine = reusing(tiny_model)
    adapter, rows = random_adapter(engine), multiplied(engine)
    with engine.before_update(adapter):
        groups = sample(engine, adapter) + sample(engine, adapter, range(9, 18), results=3)
    assert_as_without_reuse(tiny_model, engine, adapter, groups)
    assert rows == []


@pytest.mark.parametrize("change", ["weights", "tokens", "sampler"])
def test_products_of_other_weights_or_tokens_are_not_used(tiny_model, change):
    engine = reusing(tiny_model)
    adapter = random_adapter(engine)
    with engine.before_update(adapter):
        groups = sample(engine, random_adapter(engine, seed=1) if change == "sampler" else adapter)
    if change == "weights":
        adapter.weights *= 1.5
    if change == "tokens":
        groups[0][0].ids[16] += 1
    assert_as_without_reuse(tiny_model, engine, adapter, groups)


def test_other_sampling_keeps_nothing_and_after_the_update_frees_the_table(tiny_model):
    engine = reusing(tiny_model)
    adapter = random_adapter(engine)
    with engine.before_update(adapter):
        groups = sample(engine, adapter)
    used, table = engine.products.used, weakref.ref(engine.products.table)
    sample(engine, adapter, range(9, 18))
    assert engine.products.used == used > 0
    engine.gradient(adapter, weigh(groups))
    sample(engine, adapter)
    assert table() is None


def test_sampling_for_an_update_without_reuse_keeps_no_table_and_frees_no_weights(tiny_model, monkeypatch):
    engine, rested = reusing(tiny_model), []
    adapter = random_adapter(engine)
    monkeypatch.setattr(engine.tuning, "rest", lambda: rested.append(True))
    with engine.before_update(adapter, reuse=False):
        sample(engine, adapter)
    assert (engine.products, rested) == (None, [])
    assert engine.gradient(adapter, []) is None  # as when no group has an advantage
    sample(engine, adapter)
    assert rested == [True]


@pytest.mark.parametrize("learns", [True, False])
def test_a_following_rank_keeps_no_table_and_frees_weights_unless_an_update_follows(tiny_model, monkeypatch, learns):
    engine, rested = reusing(tiny_model), []
    monkeypatch.setattr(engine.tuning, "rest", lambda: rested.append(True))
    monkeypatch.setattr(ranks, "rank", lambda: 1)
    worker = ranks._Worker(Agent(engine, Always(), AgentSettings(turn_tokens=2), ProposerSettings()))
    worker._sample(worker.adapter, [Solve("Why?")], [0], 2, learns)
    assert (engine.products, rested) == (None, [] if learns else [True])


def test_a_pass_that_fails_leaves_no_wrong_product(tiny_model):
    engine = reusing(tiny_model)
    adapter = random_adapter(engine)

    def fail(*_):
        raise MemoryError

    with engine.before_update(adapter):
        engine.products.table.fill_(torch.nan)
        with engine.body.layers[0].mlp.register_forward_pre_hook(fail), pytest.raises(MemoryError):
            sample(engine, adapter)
        groups = sample(engine, adapter)
    assert_as_without_reuse(tiny_model, engine, adapter, groups)


def test_no_more_than_half_of_the_memory_is_set_aside(tiny_model):
    heap = reusing(tiny_model).heap
    assert heap.set_aside(1e300) == psutil.virtual_memory().total // 2


def test_the_proposer_and_solver_reuse_theirs_in_a_run(train_tiny, tmp_path, monkeypatch):
    gradient, kept = Engine.gradient, []

    def watched(engine, adapter, groups):
        kept.append(bool(engine.products and engine.products.used and engine.products.are_of(adapter.weights)))
        return gradient(engine, adapter, groups)

    monkeypatch.setattr(Engine, "gradient", watched)
    train_tiny(tmp_path, settings={"rounds": 1, "engine.device": "cpu", "engine.reuse_gib": 0.01})
    run = Run(tmp_path)
    assert kept == [False] * len(run.results("warm")) + [True] * len(run.results("proposer") + run.results("solver"))
