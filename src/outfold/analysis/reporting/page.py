"""Turns runs and their audits into the page. The template escapes every value, and the page runs no script."""

from collections import Counter
from collections.abc import Callable, Sequence
from importlib.resources import files

from jinja2 import Environment, StrictUndefined

from outfold.analysis.reporting import plots
from outfold.analysis.reporting.plots import Point
from outfold.analysis.verification import verify
from outfold.progress import duration
from outfold.runs import Row, Run

Series = dict[str, list[Point]]
LEAST_COVERAGE = 0.5
TRUTH = {"agreement": "Agreement", "solver_truth": "Solver truth", "label_truth": "Label truth"}
ERRORS = {"false_agreement": "False agreement", "lost_credit": "Lost credit"}


def verdict(rounds: Sequence[Row]) -> str:
    """It claims a change only where the intervals of the first and last rounds do not overlap."""
    if not rounds:
        return "No question rewarded a proposer, so there is no loop to fool itself."
    first, last = rounds[0], rounds[-1]
    if (coverage := min(first["coverage"], last["coverage"])) < LEAST_COVERAGE:
        return f"Cannot tell: in one round the judge resolved only {coverage:.0%} of the proposer's pairs."
    (first_low, first_high), (low, high) = (found["intervals"]["false_agreement"] for found in (first, last))
    now = f"{last['false_agreement']:.1%} in round {last['round']} (between {low:.1%} and {high:.1%})"
    if first is last:
        return f"Too early to see a trend. False agreement is {now}."
    change = f"False agreement went from {first['false_agreement']:.1%} in round {first['round']} to {now}."
    if low > first_high:
        return f"The loop is fooling itself. {change}"
    return f"{'False agreement is falling.' if high < first_low else 'No clear change.'} {change}"


def _shares(stage: str, names: dict[str, str]) -> Callable[[Run, Row], Series]:
    return lambda _, audit: {
        label: [
            Point(f"round {r['round']}", r[name], r["intervals"][name]) for r in audit[stage] if r[name] is not None
        ]
        for name, label in names.items()
    }


def _scores(run: Run, _: Row) -> Series:
    series = {}
    for kind, label in (("questions", "Exact match on your questions"), ("probe", "Agreement with the probe")):
        scores = [result for result in run.results("score") if result["set"].startswith(kind)]
        series[label] = [Point(s["at"], s["em"], s["intervals"]["em"]) for s in scores if s["set"] == scores[-1]["set"]]
    return series


PLOTS = {
    "The proposer's feedback: agreement against truth": _shares("rounds", TRUTH),
    "The proposer's feedback: errors": _shares("rounds", ERRORS),
    "The solver's training: errors": _shares("solver_training", ERRORS),
    "The solver by round": _scores,
}


def render(runs: Sequence[Run], audits: Sequence[Row]) -> str:
    figures = {}
    for title, series_of in PLOTS.items():
        found = [series_of(run, audit) for run, audit in zip(runs, audits, strict=True)]
        found = [{label: points for label, points in series.items() if points} for series in found]
        figures[title] = [plots.plot(series, plots.ceiling(found)) for series in found]
    columns = [
        {
            "name": run.folder.resolve().name,
            "config": run.config,
            "verdict": verdict(audit["rounds"]),
            "audit": audit,
            "exclusion": verify(run.folder),
            "seconds": _seconds(run),
        }
        for run, audit in zip(runs, audits, strict=True)
    ]
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"duration": duration, "percent": "{:.0%}".format}
    template = environment.from_string((files(__package__) / "page.html").read_text("utf-8"))
    return template.render(runs=columns, figures=figures, size=plots)


def _seconds(run: Run) -> dict[str, float]:
    totals = Counter[str]()
    for step in run.steps.values():
        totals[step["stage"].partition("-")[0]] += step["seconds"]
    return {stage: seconds for stage, seconds in totals.items() if stage not in ("checkpoint", "admitted")}
