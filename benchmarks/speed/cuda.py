"""Check the engine on a GPU against the reference, and time it beside TRL on a random model of Qwen3-4B's size.

A random model cannot follow the protocol, so this is the workload that shares least. Nothing is downloaded.
Usage: PYTHONPATH=tests python -m benchmarks.speed.cuda [--rehearse]
"""

from argparse import ArgumentParser
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from support.reference import check_against_reference, make_engine
from support.tiny import ARCHITECTURES, make_model

from .comparison import compare, summary
from .work import Job

FOUR_BILLION = {
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "initializer_range": 0.02,
    "dtype": "bfloat16",
}
TOLERANCES = {"float32": (1e-3, 1e-3), "bfloat16": (0.5, 0.3)}  # of log-probabilities, and of the gradient's norm

if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="run the same steps on the CPU, with a tiny model")
    rehearse = parser.parse_args().rehearse
    device = "cpu" if rehearse else "cuda"
    with TemporaryDirectory() as scratch:
        for architecture in ARCHITECTURES:
            model = make_model(Path(scratch, architecture), architecture)
            for dtype, tolerances in TOLERANCES.items():
                check_against_reference(model, make_engine(model, device=device, dtype=dtype), *tolerances)
            print(f"{architecture} equals the reference on {device}.")
        with torch.device(device):
            model = make_model(Path(scratch, "large"), "qwen3", **({} if rehearse else FOUR_BILLION))
        torch.cuda.empty_cache()
        files, groups = ("examples/handbook", "examples/handbook-questions.jsonl"), 4 if rehearse else 32
        job = Job(scratch, model, *files, groups, device, "bfloat16", micro_batch_tokens=4096)
        job.prepare(lesson_steps=0)
        print(summary(compare(job, 1 if rehearse else 3, ["step_low_sharing"])))
