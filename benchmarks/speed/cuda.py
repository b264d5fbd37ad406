"""Check the engine on a GPU against the reference, and time it beside TRL on a random model of 4B weights.

A random model cannot follow the protocol, so this is the workload that shares least. Nothing is downloaded.
Usage: PYTHONPATH=tests python -m benchmarks.speed.cuda [--architecture qwen3_5_text] [--rehearse]
"""

from argparse import ArgumentParser
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from support.reference import check_against_reference, make_engine
from support.tiny import ARCHITECTURES, make_model

from .comparison import compare, summary
from .work import Job

QWEN3_4B = {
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
QWEN3_5_4B = QWEN3_4B | {
    "intermediate_size": 9216,
    "num_hidden_layers": 32,
    "layer_types": ["linear_attention", "linear_attention", "linear_attention", "full_attention"] * 8,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "vocab_size": 248320,
}
FOUR_BILLION = {"qwen3": QWEN3_4B, "qwen3_5_text": QWEN3_5_4B}
TOLERANCES = {"float32": (1e-3, 1e-3), "bfloat16": (0.5, 0.3)}  # of log-probabilities, and of the gradient's norm

if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="run the same steps on the CPU, with a tiny model")
    parser.add_argument("--architecture", choices=FOUR_BILLION, default="qwen3", help="of the model that is timed")
    options = parser.parse_args()
    rehearse, timed = options.rehearse, options.architecture
    device = "cpu" if rehearse else "cuda"
    with TemporaryDirectory() as scratch:
        for architecture in ARCHITECTURES:
            model = make_model(Path(scratch, architecture), architecture)
            for dtype, tolerances in TOLERANCES.items():
                check_against_reference(model, make_engine(model, device=device, dtype=dtype), *tolerances)
            print(f"{architecture} equals the reference on {device}.")
        with torch.device(device):
            model = make_model(Path(scratch, "large"), timed, **({} if rehearse else FOUR_BILLION[timed]))
        torch.cuda.empty_cache()
        files, groups = ("examples/handbook", "examples/handbook-questions.jsonl"), 4 if rehearse else 32
        job = Job(scratch, model, *files, groups, device, "bfloat16", micro_batch_tokens=4096)
        job.prepare(lesson_steps=0)
        print(summary(compare(job, 1 if rehearse else 3, ["step_low_sharing"])))
