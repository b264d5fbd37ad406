"""Train the default, CrossFit and coupled methods on one corpus, doing the work that they share once.

Usage: python benchmarks/methods.py CORPUS DIR [RUN_WITH_A_WARM_START]
"""

import sys
from pathlib import Path

import outfold
from outfold.config import override
from outfold.runs import Run, is_run, opening

if __name__ == "__main__":
    corpus, folder = sys.argv[1], Path(sys.argv[2])
    outfold.train(corpus, folder / "default", settings={"warm.reuse": sys.argv[3]} if sys.argv[3:] else {})
    settings = {"warm.reuse": str(folder / "default")}
    outfold.train(corpus, first := folder / "round-1", method="coupled", settings=settings | {"rounds": 1})
    for method in ("crossfit", "coupled"):
        if not is_run(folder / method):
            opening.fork(first, folder / method, override(Run(first).config, {"method": method}))
        outfold.train(corpus, folder / method, method=method, settings=settings)
