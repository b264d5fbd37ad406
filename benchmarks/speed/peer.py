"""The workloads on TRL's GRPOTrainer and batched `generate`, with everything that makes them faster switched on."""

import os
from functools import partial
from pathlib import Path
from types import SimpleNamespace

os.environ |= {"TRL_EXPERIMENTAL_SILENCE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model, set_peft_model_state_dict
from safetensors.torch import load_file
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    ContinuousBatchingConfig,
    GenerationConfig,
    PrinterCallback,
    TrainerCallback,
)
from trl import GRPOConfig, GRPOTrainer

from outfold.agents.episode import Solve
from outfold.agents.rollout import Agent
from outfold.config import EngineSettings
from outfold.engine.adapter import SCALE
from outfold.engine.loading import avoid_cudnn_attention
from outfold.engine.memory import keep_freed_memory
from outfold.engine.trace import record

from . import work
from .turns import clock, start_together

MICRO_BATCHES = {"cpu": (1, 2, 5, 10), "cuda": (2, 5, 10, 20)}
# Ways to sample: by `generate`, or by continuous batching with these settings.
SAMPLERS = {
    "cpu": {"batched": None, "continuous": {"page_size": 32, "num_blocks": 640, "max_batch_tokens": 512}},
    "cuda": {
        "batched": None,
        "continuous": {"max_memory_percent": 0.5, "use_cuda_graph": False},
        "continuous with graphs": {"max_memory_percent": 0.5, "use_cuda_graph": True},
    },
}


class Generator:
    """Stands where our engine does in the episode loop, so that prompts, search and budgets are the very same."""

    settings, context_tokens = EngineSettings(rollout_groups=10**6), None

    def __init__(self, model, tokenizer, continuous):
        self.model, self.tokenizer, self.continuous = model, tokenizer, continuous
        self.end_tokens = frozenset([tokenizer.eos_token_id])

    def session(self, _adapter, groups, seeds):
        traces = [trace for group in groups for trace in group]
        return SimpleNamespace(generate=partial(self._generate, traces, seeds is not None))

    def _generate(self, traces, sample, guides):
        pairs = [(traces[index], guide) for index, guide in guides.items() if not guide.done]
        sampling = {"do_sample": True, "top_k": 0, "top_p": 1.0, "temperature": 1.0} if sample else {"do_sample": False}
        options = sampling | {"max_new_tokens": max(guide.limit for _, guide in pairs), "pad_token_id": 0}
        (self._continuously if self.continuous else self._in_a_batch)(pairs, options)

    def _in_a_batch(self, pairs, options):
        def finished(ids, _scores):
            for (trace, guide), token in zip(pairs, ids[:, -1].tolist(), strict=True):
                if not guide.done:
                    record(trace, guide, token)
            return torch.tensor([guide.done for _, guide in pairs], device=ids.device)

        inputs = self.tokenizer.pad(
            {"input_ids": [trace.ids for trace, _ in pairs]}, padding_side="left", return_tensors="pt"
        )
        self.model.generate(**inputs.to(self.model.device), **options, stopping_criteria=[finished], use_cache=True)

    def _continuously(self, pairs, options):
        """It can stop at a token but not at a string. So it stops where a tag closes, and is given the rest free."""
        closing, musing = self.tokenizer.encode("</", add_special_tokens=False)[0], isinstance(pairs[0][1], work.Musing)
        outputs = self.model.get_base_model().generate_batch(
            [list(trace.ids) for trace, _ in pairs],
            generation_config=GenerationConfig(**options, eos_token_id=-1 if musing else [closing, *self.end_tokens]),
            continuous_batching_config=ContinuousBatchingConfig(**self.continuous),
            progress_bar=False,
        )
        for (trace, guide), output in zip(pairs, outputs.values(), strict=True):
            tag = "search>" if "<search>" in self.tokenizer.decode(output.generated_tokens) else "answer>"
            for token in [*output.generated_tokens, *self.tokenizer.encode(tag), *self.end_tokens]:
                if not guide.done:
                    record(trace, guide, token)


class Stopwatch(TrainerCallback):
    def on_step_begin(self, *_, **__):
        self.started = clock()

    def on_step_end(self, *_, **__):
        self.seconds = clock() - self.started


class Peer:
    def __init__(self, job):
        keep_freed_memory()
        avoid_cudnn_attention()
        self.job, self.tokenizer = job, AutoTokenizer.from_pretrained(job.model)
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        base = AutoModelForCausalLM.from_pretrained(job.model, dtype=getattr(torch, job.dtype)).to(job.device)
        rank = EngineSettings().lora_rank
        config = LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=SCALE * rank, target_modules="all-linear")
        self.model = get_peft_model(base, config, autocast_adapter_dtype=False)

    def rollouts(self, workload, questions, sampler="batched"):
        """From the merged adapter, which is faster."""
        kind, greedy = work.MusingAgent if workload == "step_low_sharing" else Agent, workload == "eval"
        agent = self.job.agent(Generator(self.model, self.tokenizer, SAMPLERS[self.job.device][sampler]), kind)
        tasks, started = [Solve(question.text) for question in questions], clock()
        self.model.get_base_model().generation_config = GenerationConfig()  # the guides decide when a turn ends
        self.model.eval().merge_adapter()
        groups = agent.run(
            None, tasks, rollouts=1 if greedy else work.ROLLOUTS, seeds=None if greedy else [0] * len(tasks)
        )
        self.model.train().unmerge_adapter()
        return groups, clock() - started

    def restore(self, workload):
        weights = load_file(self.job.adapter_path)
        untaught = workload == "step_low_sharing"
        set_peft_model_state_dict(self.model, {k: v * (not untaught or "lora_A" in k) for k, v in weights.items()})

    def step(self, workload, questions, micro_batch, sample):
        """One step of the trainer. `sample` gives the groups of episodes, and how long they took."""
        made = {}

        def rollout_func(prompts, _trainer):
            groups, seconds = sample()
            scores = [work.earned(workload, *pair) for pair in zip(questions, groups, strict=True)]
            made.update(groups=groups, scores=scores, sampled=(groups, seconds))
            traces = [episode.trace for group in groups for episode in group]
            assert len(traces) == len(prompts)
            starts, picks = [t.picks[0].position for t in traces], [{p.position for p in t.picks} for t in traces]
            return {
                "prompt_ids": [trace.ids[:start] for trace, start in zip(traces, starts, strict=True)],
                "completion_ids": [trace.ids[start:] for trace, start in zip(traces, starts, strict=True)],
                "env_mask": [
                    [int(at in p) for at in range(min(p), len(t.ids))] for t, p in zip(traces, picks, strict=True)
                ],
                "logprobs": None,
            }

        def reward(**_):
            return [score for some in made["scores"] for score in some]

        settings = GRPOConfig(
            output_dir=str(Path(self.job.folder) / "trl"),
            use_cpu=self.job.device == "cpu",
            bf16=self.job.dtype == "bfloat16",
            activation_checkpointing=False,
            beta=0.0,
            loss_type="grpo",
            num_generations=work.ROLLOUTS,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=len(questions) * work.ROLLOUTS // micro_batch,
            learning_rate=work.LEARNING_RATE,
            max_grad_norm=work.CLIP,
            max_steps=1,
            shuffle_dataset=False,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = GRPOTrainer(
            self.model,
            reward,
            settings,
            Dataset.from_dict({"prompt": [question.text for question in questions]}),
            processing_class=self.tokenizer,
            rollout_func=rollout_func,
            callbacks=[stopwatch := Stopwatch()],
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
        return stopwatch.seconds, made


def sweep(job, workloads):
    """Seconds under each way to sample each kind of step, and under each micro-batch that fits."""
    peer, questions, swept = Peer(job), job.draw("step", -1), {}
    recurrent = "linear_attention" in getattr(peer.model.config, "layer_types", ())
    samplers = ["batched"] if recurrent else SAMPLERS[job.device]  # continuous batching refuses such layers
    peer.restore("step")
    peer.rollouts("eval", questions[:1])
    for workload in (name for name in ("step_low_sharing", "step") if name in workloads):
        peer.restore(workload)
        asked = job.draw(workload, -1)
        sampled = {sampler: peer.rollouts(workload, asked, sampler) for sampler in samplers}
        swept[workload] = {sampler: seconds for sampler, (_, seconds) in sampled.items()}
    groups, steps = sampled["batched"][0][: 2 if job.device == "cpu" else None], {}
    peer.step("step", questions[:1], 5, lambda: (groups[:1], 0))
    for size in MICRO_BATCHES[job.device]:
        if (job.groups // 2 * work.ROLLOUTS) % size == 0:
            try:
                steps[size] = peer.step("step", questions[: len(groups)], size, lambda: (groups, 0))[0]
            except torch.OutOfMemoryError:
                break
    return swept | {"micro_batch": steps}


def measure(job, workloads, repeat, fastest):
    """`fastest` is what won each part of the sweep."""
    peer, results, first = Peer(job), {}, job.draw("step", -1)[:1]
    torch.manual_seed(repeat)
    peer.restore("step")
    peer.rollouts("eval", first)
    peer.step("step", first, 5, partial(peer.rollouts, "step", first))  # loads kernels, and first touches its memory
    for workload in workloads:
        questions = job.draw(workload, repeat)
        peer.restore(workload)
        if workload == "eval":
            start_together(turns=2)
            groups, seconds = peer.rollouts(workload, questions)
            results[workload] = {"seconds": seconds} | work.counts(groups)
        elif workload == "step_all_live" and "step" in results:
            results[workload] = results["step"] | {"live": 1.0}  # TRL does the same work whatever the rewards
        else:
            start_together(turns=10 if workload == "step" else 2)
            sample = partial(peer.rollouts, workload, questions, fastest[workload])
            seconds, made = peer.step(workload, questions, int(fastest["micro_batch"]), sample)
            results[workload] = {"seconds": seconds} | work.counts(made["groups"], made["scores"])
            if workload == "step":
                groups, seconds = made["sampled"] if fastest["step"] == "batched" else peer.rollouts("step", questions)
                results["rollout"] = {"seconds": seconds} | work.counts(groups)
    return results
