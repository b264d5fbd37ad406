"""outfold against TRL's GRPOTrainer on the CPU, in float32. Usage: make bench [ARGS="--json --repeats 1"]"""

import json
from argparse import ArgumentParser
from pathlib import Path

from outfold.engine.loading import SMALL_MODEL
from outfold.seeds import derive_seed

from .comparison import compare, summary
from .work import Job

if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--corpus", default="examples/handbook")
    parser.add_argument("--questions", default="examples/handbook-questions.jsonl")
    parser.add_argument("--groups", type=int, default=8, help="questions in a step")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--reuse-gib", type=float, default=6, help="our engine.reuse_gib; the default is timed too")
    parser.add_argument("--interleave", action="store_true", help="for a busy host; it holds both sides in memory")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    folder = Path("runs", "bench", f"{derive_seed(options.model, options.corpus):x}")
    inputs = options.model, options.corpus, options.questions
    job = Job(str(folder), *inputs, options.groups, reuse_gib=options.reuse_gib)
    job.prepare()
    result = compare(job, options.repeats, interleave=options.interleave)
    print(json.dumps(result) if options.json else summary(result))
