"""The workloads on outfold's engine, with the least time that the machine could do each in."""

from contextlib import nullcontext
from functools import partial

import torch

from outfold.agents.episode import Solve
from outfold.agents.rollout import Agent
from outfold.engine.forest import Forest
from outfold.engine.matrices import Matrix
from outfold.engine.tree_cache import LANE_TOKENS
from outfold.training import rewards

from . import work
from .turns import clock, start_together


class Floor:
    """Necessary arithmetic at the measured rate of products, plus a read of the weights for each decoding pass."""

    def __init__(self, engine):
        config, self.passes = engine.body.config, 0
        self.weights = sum(layer.in_features * layer.out_features for layer in engine.tuning.layers.values())
        self.lora = len(engine.new_adapter().weights)
        self.head = engine.head.weight.numel()
        attending = sum(hasattr(layer, "self_attn") for layer in engine.body.layers)
        self.attention = 2 * attending * config.num_attention_heads * config.head_dim
        options = {"dtype": engine.dtype, "device": engine.device}
        rows = torch.randn(2048, 2048, **options)
        layouts = Matrix(rows), Matrix(rows.bfloat16().to(engine.dtype))  # the second is one that can be halved
        self.rate = 2 * 2048**3 / min(_fastest(partial(matrix, rows)) for matrix in layouts)
        matrices = [
            (layer.matrix, torch.randn(1, layer.in_features, **options)) for layer in engine.tuning.layers.values()
        ]
        body_read = _fastest(lambda: [matrix(row) for matrix, row in matrices])
        self.read = body_read * (1 + self.head / self.weights)
        grow = Forest.grow  # a replayed pass calls none of the model's hooks

        def counted(forest, feeds):
            chunk, outputs = grow(forest, feeds)
            self.passes += len(chunk.tokens) < LANE_TOKENS  # in a longer one, arithmetic hides the read
            return chunk, outputs

        Forest.grow = counted

    def sampling(self, traces):
        passes, self.passes = self.passes, 0
        return self._products(traces, 1, 0, 1) / self.rate + passes * self.read

    def update(self, traces):
        """Backward to the inputs and the adapter's weights. Sampling has been forward already."""
        self.passes = 0
        return self._products(traces, 1, 2, 2) / self.rate

    def _products(self, traces, frozen, lora, attention):
        nodes, picked, pairs = {}, set(), 0
        for trace in traces:
            node, positions = None, {pick.position for pick in trace.picks}
            for position, token in enumerate(trace.context, 1):
                pairs += position * ((node, token) not in nodes)
                node = nodes.setdefault((node, token), len(nodes))
                if position in positions:
                    picked.add(node)
        products = len(nodes) * (frozen * self.weights + lora * self.lora) + len(picked) * frozen * self.head
        return 2 * (products + pairs * attention * self.attention)


def _fastest(call):
    def once():
        started = clock()
        call()
        return clock() - started

    return min(once() for _ in range(8))


def measure(job, workloads, repeat):
    engine, results = job.engine(), {}
    floor = Floor(engine)

    def play(workload, questions):
        adapter, greedy = engine.new_adapter(), workload == "eval"
        if workload != "step_low_sharing":
            adapter.load(job.adapter_path)
        agent = job.agent(engine, work.MusingAgent if workload == "step_low_sharing" else Agent)
        tasks, seeds = [Solve(q.text) for q in questions], [1000 * repeat + at for at in range(len(questions))]
        started = clock()
        with nullcontext() if greedy else engine.before_update(adapter):
            groups = agent.run(adapter, tasks, rollouts=1 if greedy else work.ROLLOUTS, seeds=None if greedy else seeds)
        sampled = {"seconds": clock() - started, "floor": floor.sampling([e.trace for g in groups for e in g])}
        if greedy:
            return {"eval": sampled | work.counts(groups)}
        started = clock()
        scores = [work.earned(workload, *pair) for pair in zip(questions, groups, strict=True)]
        weighted = [
            [(episode.trace, advantage) for episode, advantage in zip(group, rewards.standardise(some), strict=True)]
            for group, some in zip(groups, scores, strict=True)
        ]
        engine.update(adapter, weighted, work.LEARNING_RATE, work.CLIP)
        seconds = sampled["seconds"] + clock() - started
        least = sampled["floor"] + floor.update([trace for group in weighted for trace, weight in group if weight])
        step = {workload: {"seconds": seconds, "floor": least} | work.counts(groups, scores)}
        return step | ({"rollout": sampled | work.counts(groups)} if workload == "step" else {})

    for workload in workloads:
        play("step_all_live", job.draw("step", -1)[:1])  # first calls pack weights and compile kernels
        if engine.products and workload != "eval":
            engine.products.table.zero_()  # as for the peer, memory is first touched untimed
        if workload != "step_all_live":  # the peer's `step` serves for it
            start_together()
        results |= play(workload, job.draw(workload, repeat))
    return results
