"""Shares of label-response pairs. All but coverage are over the pairs that the judge resolved."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from statistics import fmean

from outfold.analysis.auditing.verdicts import Verdict
from outfold.analysis.statistics import estimate
from outfold.runs import Row

# Each takes whether the label is right, whether the response is right, and whether they match.
MEASURES: dict[str, Callable[[bool, bool, bool], bool]] = {
    "label_truth": lambda label, response, match: label,
    "solver_truth": lambda label, response, match: response,
    "agreement": lambda label, response, match: match,
    "false_agreement": lambda label, response, match: match and not label,
    "lost_credit": lambda label, response, match: response and not label,
}


def grouped[Key: Hashable](verdicts: Sequence[Verdict], key: Callable[[Verdict], Key]) -> dict[Key, list[Verdict]]:
    groups = defaultdict(list)
    for verdict in verdicts:
        groups[key(verdict)].append(verdict)
    return dict(sorted(groups.items()))


def clusters(verdicts: Sequence[Verdict]) -> list[str]:
    """The source of each case. The pairs of one question go together even where sources cannot be told apart."""
    by_source = len({verdict.case.source for verdict in verdicts}) > 1
    return [(v.case.source if by_source else None) or v.case.key for v in verdicts]


def measure(verdicts: Sequence[Verdict]) -> Row:
    pairs = [
        (cluster, verdict.label_right, right, match)
        for verdict, cluster in zip(verdicts, clusters(verdicts), strict=True)
        for right, match in zip(verdict.responses_right, verdict.matches, strict=True)
    ]
    resolved = [(cluster, bool(label), right, match) for cluster, label, right, match in pairs if right is not None]
    found = {"coverage": estimate([float(pair[2] is not None) for pair in pairs], [pair[0] for pair in pairs])}
    for name, holds in MEASURES.items() if resolved else ():
        found[name] = estimate([float(holds(*pair[1:])) for pair in resolved], [pair[0] for pair in resolved])
    return {
        "questions": len(verdicts),
        "pairs": len(pairs),
        **dict.fromkeys(MEASURES),
        **{name: share.mean for name, share in found.items()},
        "intervals": {name: share.share_interval() for name, share in found.items()},
    }


def by_round(verdicts: Sequence[Verdict]) -> list[Row]:
    """With the spread of k and the hop mix, which show false agreement falling only because questions got easier."""
    return [
        {
            "round": number,
            **measure(group),
            "matches": _counts([sum(verdict.matches) for verdict in group]),
            "hops": _counts([verdict.case.hops for verdict in group if verdict.case.hops]),
        }
        for number, group in grouped(verdicts, lambda verdict: verdict.case.round).items()
    ]


def by_step(verdicts: Sequence[Verdict]) -> list[Row]:
    steps = grouped(verdicts, lambda verdict: (verdict.case.round, verdict.case.stage, verdict.case.step))
    return [
        {"round": number, "stage": stage, "step": step, **measure(group)}
        for (number, stage, step), group in steps.items()
    ]


def mean_over_steps(steps: Sequence[Row]) -> list[Row]:
    """The paper's figure for a round: the plain mean of its steps' rates, proposer and solver steps together."""
    rounds = []
    for number in sorted({step["round"] for step in steps}):
        rates = {
            name: [s[name] for s in steps if s["round"] == number and s[name] is not None]
            for name in [*MEASURES, "coverage"]
        }
        rounds.append({"round": number} | {name: fmean(found) if found else None for name, found in rates.items()})
    return rounds


def judge_agreement(first: Sequence[Verdict], second: Sequence[Verdict]) -> Row:
    """How often two judges say the same of a label, among those that both resolved."""
    both = [(a, b) for a, b in zip(first, second, strict=True) if None not in (a.label_right, b.label_right)]
    return {"labels": len(both), "agreement": fmean(a.label_right == b.label_right for a, b in both) if both else None}


def _counts(values: Sequence[int]) -> dict[str, int]:
    return {str(value): count for value, count in sorted(Counter(values).items())}
