"""The rate of solver steps in two one-thread processes, against one. Usage: python benchmarks/ranks.py RUN [REPEATS]

RUN lends its warm start. A run's first step packs weights and compiles kernels, and is left out.
"""

import os
import subprocess
import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from outfold.runs import Run

SETTINGS = {"agent.decoding": "guided", "rounds": 1, "solver.updates": 3, "solver.batch": 48, "probe_questions": 0}
TRAIN = ["train", "examples/handbook", "--method", "supervised", "--questions", "examples/handbook-questions.jsonl"]


def seconds(ranks, warm, seed):
    settings = SETTINGS | {"warm.reuse": warm, "seed": seed}
    changes = [part for key, value in settings.items() for part in ("--set", f"{key}={value}")]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", str(ranks)]
    with TemporaryDirectory() as out:
        command = [*torchrun, "-m", "outfold", *TRAIN, "--out", out, *changes]
        subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, stdout=subprocess.DEVNULL, check=True)
        return [step["seconds"] for step in Run(Path(out)).steps.values() if step["stage"] == "solver"][1:]


if __name__ == "__main__":
    ratios = []
    for seed in range(int(sys.argv[2]) if len(sys.argv) > 2 else 2):
        one, two = (seconds(ranks, sys.argv[1], seed) for ranks in (1, 2))
        ratios += [alone / shared for alone, shared in zip(one, two, strict=True)]
        print(f"Seconds in one process: {one}; in two: {two}", flush=True)
    print(f"Two processes run {median(ratios):.2f} times as fast ({min(ratios):.2f} to {max(ratios):.2f}).")
