"""Runs the two sides in turn, each in a process of its own, and sets their medians side by side."""

import sys
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean, median

from outfold.cli.summaries import table
from outfold.config import EngineSettings

from .turns import by_turns
from .work import cached

KEYS = ("step", "step_all_live", "step_low_sharing", "rollout", "eval")
# `rollout` is the first half of `step`. `eval` goes first, as it would free the table that the steps reuse.
WORKLOADS = ["eval", "step", "step_all_live", "step_low_sharing"]
DEFAULT = "ours_in_default_memory"


def _call(module, function, job, *arguments):
    import torch

    from outfold.training.forecast import peak_memory  # importing the engine turns huge pages on, for both sides

    sys.stdout = sys.stderr
    result = getattr(import_module(f".{module}", __package__), function)(job, *arguments)
    print(module, result)
    return result, peak_memory(torch.device(job.device))


def _apart(*call):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_call, *call).result()


def compare(job, repeats, workloads=WORKLOADS, interleave=False):
    """If the sides `interleave`, both are in memory at once, and ours is timed only as `job` has it."""
    saved = Path(job.folder) / f"sweep-{job.dtype}-{job.groups}.json"
    swept = cached(saved, lambda: _apart("peer", "sweep", job, workloads)[0])
    fastest = {name: min(tried, key=tried.get) for name, tried in swept.items()}
    by_default, runs = replace(job, reuse_gib=EngineSettings().reuse_gib), defaultdict(list)
    for repeat in range(repeats):
        calls = ("ours", "measure", job, workloads, repeat), ("peer", "measure", job, workloads, repeat, fastest)
        ours, peer = by_turns(*((_call, *call) for call in calls)) if interleave else (_apart(*call) for call in calls)
        runs["ours"].append(ours)
        runs["peer"].append(peer)
        if job != by_default and not interleave:
            runs[DEFAULT].append(_apart("ours", "measure", by_default, workloads, repeat))
    sides = {side: _medians([result for result, _ in found]) for side, found in runs.items()}
    each = _ratios(runs["ours"], runs["peer"])
    default_runs = runs.get("ours" if job == by_default else DEFAULT)
    each_by_default = _ratios(default_runs, runs["peer"]) if default_runs else {}
    return {
        "ratios": {name: median(ratios) for name, ratios in each.items()},
        "each_repeat": each,
        "ratios_in_default_memory": {name: median(ratios) for name, ratios in each_by_default.items()},
        **sides,
        "peak_bytes": {side: max(peak for _, peak in found) for side, found in runs.items()},
        "sweep": swept,
    }


def _ratios(our_runs, peer_runs):
    pairs = [(ours, peer) for (ours, _), (peer, _) in zip(our_runs, peer_runs, strict=True)]
    return {name: [peer[name]["seconds"] / ours[name]["seconds"] for ours, peer in pairs] for name in pairs[0][0]}


def _medians(results):
    return {
        name: {key: (fmean if key == "live" else median)([r[name][key] for r in results]) for key in results[0][name]}
        for name in KEYS
        if name in results[0]
    }


def summary(result):
    timings = ["Ours, s", "Peer, s", "Ratio", "Range", "In default memory", "Floor/ours"]
    rows = [["", *timings, "Live", "Tokens (sampled), ours", "peer"]]
    by_default = result["ratios_in_default_memory"]
    for name, ours in result["ours"].items():
        peer, ratios = result["peer"][name], result["each_repeat"][name]
        rows.append(
            [
                name,
                *(f"{side['seconds']:.1f}" for side in (ours, peer)),
                f"{result['ratios'][name]:.2f}",
                f"{min(ratios):.2f}-{max(ratios):.2f}",
                f"{by_default[name]:.2f}" if by_default else "",
                f"{ours['floor'] / ours['seconds']:.0%}",
                f"{ours['live']:.0%}" if "live" in ours else "",
                *(f"{side['tokens']:.0f} ({side['sampled']:.0f})" for side in (ours, peer)),
            ]
        )
    peaks = ", ".join(f"{side} {peak / 2**30:.1f} GiB" for side, peak in result["peak_bytes"].items())
    swept = (f"{name} {option}: {s:.1f} s" for name, tried in result["sweep"].items() for option, s in tried.items())
    return f"{table(rows)}\nPeak memory: {peaks}.\nThe peer took the fastest of {'; '.join(swept)}."
