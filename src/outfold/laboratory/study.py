"""A study: arms compared over seeds, with paired intervals."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from joblib import Parallel, cpu_count, delayed

from outfold.analysis.auditing.measures import MEASURES
from outfold.analysis.statistics import estimate
from outfold.config import Section, flatten, override
from outfold.errors import UserError, require_empty
from outfold.laboratory.setting import ARMS, lab_config
from outfold.laboratory.world import Dials
from outfold.progress import Progress
from outfold.runs import Row
from outfold.runs.journal import write_durably

MARKER, LOCK, MOST_SEEDS = "outfold-lab.json", ".outfold-lab.lock", 1000
SHARES = (*MEASURES, "coverage")
BASELINES = ("coupled", "crossfit")


class _WorldSettings(Section):
    world: Dials = Dials()


def lab(
    out: str | Path,
    *,
    arms: str | Sequence[str] | None = None,
    seeds: str | Iterable[int] = range(10),
    replay: bool = False,
    settings: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Run each arm on each seed, or resume. `settings` takes the world's dials, as world.NAME, beside the usual ones.

    Seeds run side by side with one thread each, so `seconds` are those of one core.
    """
    folder, progress = Path(out), progress or Progress()
    names, numbers, flat = _arms(arms), _seeds(seeds), dict(flatten(settings or {}))
    if fixed := {"method", "msv", "seed"} & set(flat):
        raise UserError(f"The arms and seeds decide {' and '.join(sorted(fixed))}, so it cannot be set.")
    changes = {key: value for key, value in flat.items() if not key.startswith("world.")}
    dials = override(_WorldSettings(), {key: flat[key] for key in flat.keys() - changes.keys()}).world
    design = {"world": dials.model_dump(), **lab_config(changes).model_dump(mode="json", exclude={"model"})}
    _require_same_study(folder, design | {"model": changes.get("model")})
    jobs = (delayed(_run_seed)(folder, seed, dials, changes, names, replay) for seed in numbers)
    progress.stage("Seeds", len(numbers))
    trials = []
    try:
        with FileLock(folder / LOCK, timeout=0):
            for trial in Parallel(min(len(numbers), cpu_count()), return_as="generator")(jobs):
                trials.append(trial)
                progress.advance()
    except Timeout as error:
        raise UserError(f"Another process is running the study in {out}.") from error
    by_arm = {name: [trial[name] for trial in trials] for name in names}
    baselines = [name for name in BASELINES if name in names]
    pairs = [(first, to) for at, first in enumerate(baselines) for to in names if to not in baselines[: at + 1]]
    result: dict[str, Any] = {
        "seeds": numbers,
        "world": dials.model_dump(),
        "arms": {name: _summarise(found) for name, found in by_arm.items()},
        "comparisons": [{"from": first, "to": to, **_compare(by_arm[first], by_arm[to])} for first, to in pairs],
    }
    if replay:
        result["replay"] = _summarise_replay([trial["replay"] for trial in trials])
    return result


def _run_seed(
    folder: Path, seed: int, dials: Dials, settings: Mapping[str, Any], arms: Sequence[str], replay: bool
) -> dict[str, Row]:
    import torch

    from outfold.laboratory.trial import REPLAY, Trial

    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # so that results and times do not depend on how many seeds run
    try:
        trial = Trial(folder / f"seed-{seed}", seed, dials, settings)
        return {name: trial.result(name) for name in [*arms, *[REPLAY] * replay]}
    finally:
        torch.set_num_threads(threads)


def _arms(arms: str | Sequence[str] | None) -> list[str]:
    names = [name.strip() for name in arms.split(",")] if isinstance(arms, str) else list(arms or ARMS)
    if unknown := [name for name in names if name not in ARMS]:
        raise UserError(f"Unknown arm {unknown[0]!r}. Choose from: {', '.join(ARMS)}.")
    return list(dict.fromkeys(names))


def _seeds(seeds: str | Iterable[int]) -> list[int]:
    if isinstance(seeds, str):
        ranges = [re.fullmatch(r"\s*(\d+)\s*(?:-\s*(\d+)\s*)?", part) for part in seeds.split(",")]
        spans = [range(int(found[1]), int(found[2] or found[1]) + 1) for found in ranges if found]
        if len(spans) < len(ranges) or not all(spans):
            raise UserError(f"Give seeds as numbers or rising ranges, such as 0-9 or 1,5; got {seeds!r}.")
        seeds = (seed for span in spans for seed in span[: MOST_SEEDS + 1])
    numbers = list(dict.fromkeys(seeds))
    if not 0 < len(numbers) <= MOST_SEEDS:
        raise UserError(f"A study takes from 1 to {MOST_SEEDS} seeds.")
    return numbers


def _require_same_study(folder: Path, design: Row) -> None:
    if (folder / MARKER).is_file():
        stored = dict(flatten(json.loads((folder / MARKER).read_bytes())))
        if changes := [f"{k} is {v!r}, but was {stored.get(k)!r}" for k, v in flatten(design) if v != stored.get(k)]:
            raise UserError(f"Cannot resume {folder}: {'; '.join(changes)}. Repeat its settings, or use a new --out.")
    else:
        require_empty(folder)
        write_durably(folder / MARKER, json.dumps(design, indent=2).encode())


def _means(rows: Sequence[Row], names: Iterable[str]) -> Row:
    """Over the seeds that have the figure."""
    values = {name: [row[name] for row in rows if row.get(name) is not None] for name in names}
    found = {name: estimate(some, [None] * len(some)) for name, some in values.items() if some}
    means = {name: found[name].mean if name in found else None for name in values}
    return means | {"intervals": {name: mean.interval() for name, mean in found.items()}}


def _by_round(trials: Sequence[Row], table: str) -> dict[int, list[Row]]:
    rows = [row for trial in trials for row in trial[table]]
    return {number: [r for r in rows if r["round"] == number] for number in sorted({row["round"] for row in rows})}


def _summarise(trials: Sequence[Row]) -> Row:
    def spread(rows: Sequence[Row]) -> dict[str, float]:
        keys, total = sorted({k for row in rows for k in row["matches"]}), sum(row["questions"] for row in rows)
        return {k: sum(row["matches"].get(k, 0) for row in rows) / total for k in keys}

    return {
        "rounds": [
            {"round": number, **_means(rows, SHARES), "matches": spread(rows)}
            for number, rows in _by_round(trials, "rounds").items()
        ],
        "mean_over_steps": [
            {"round": number, **_means(rows, SHARES)} for number, rows in _by_round(trials, "mean_over_steps").items()
        ],
        "heldout": [
            {"at": rows[0]["at"], **_means(rows, ("em", "hops_1", "hops_2"))}
            for rows in zip(*(trial["heldout"] for trial in trials), strict=True)
        ],
        **_means(list(map(_final, trials)), ("heldout_em", "admission_rate", "scored", "sources_covered", "seconds")),
    }


def _final(trial: Row) -> Row:
    return (trial["rounds"] or [{}])[-1] | trial | {"heldout_em": trial["heldout"][-1]["em"]}


def _differences(first: Sequence[Row], second: Sequence[Row], names: Sequence[str]) -> Row:
    pairs = zip(first, second, strict=True)
    return _means([{n: b[n] - a[n] for n in names if None not in (a.get(n), b.get(n))} for a, b in pairs], names)


def _compare(first: Sequence[Row], second: Sequence[Row]) -> Row:
    names = (*MEASURES, "heldout_em", "admission_rate", "seconds")
    return _differences(list(map(_final, first)), list(map(_final, second)), names)


def _summarise_replay(trials: Sequence[Row]) -> Row:
    by_arm = {arm: [trial.get(arm, {}) for trial in trials] for arm in trials[0]}
    return {
        arm: _means(rows, SHARES) | {"against_untrained": _differences(by_arm["untrained"], rows, list(MEASURES))}
        for arm, rows in by_arm.items()
    }
