"""From a judge's references to the truth of labels and responses.

A reader seldom words an answer just as the label does. So a label is right if it contains a reference or lies within
one, wrong if they share no word, and otherwise unresolved. A response is right if it is the same answer as the truth,
wrong if it shares no word with it, and otherwise unresolved. One notion of "the same" thus holds over all resolved
pairs, and  agreement - solver truth = false agreement - lost credit.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from outfold.analysis.auditing.cases import Case, digest
from outfold.analysis.auditing.judges import Judge, Reading
from outfold.answers import answer_key, compatible, same_answer
from outfold.errors import Outage
from outfold.progress import Progress
from outfold.runs.journal import json_line, write_durably

BATCH = 64
_SLIGHT = frozenset(["the", "a", "an", "of", "in", "on", "and", "to", "for", "by", "at"])


@dataclass(frozen=True, slots=True)
class Verdict:
    """None stands for unresolved."""

    case: Case
    reference: str | None
    label_right: bool | None
    responses_right: list[bool | None]

    @property
    def matches(self) -> list[bool]:
        return [same_answer(response, self.case.label) for response in self.case.responses]


def gold_verdict(case: Case) -> Verdict:
    """The log's own reference is exact, so it leaves nothing between right and wrong."""
    if not answer_key(reference := case.reference or ""):
        return _unresolved(case)
    right: list[bool | None] = [same_answer(response, reference) for response in case.responses]
    return Verdict(case, reference, same_answer(case.label, reference), right)


def verdict(case: Case, references: Sequence[str]) -> Verdict:
    label_right = any(compatible(case.label, reference) for reference in references)
    if not references or (not label_right and _overlaps(case.label, references)):
        return _unresolved(case)
    truth = case.label if label_right else references[0]
    right = [
        True if same_answer(response, truth) else None if _overlaps(response, [truth, *references]) else False
        for response in case.responses
    ]
    return Verdict(case, references[0], label_right, right)


def _unresolved(case: Case) -> Verdict:
    return Verdict(case, None, None, [None] * len(case.responses))


def _overlaps(answer: str, others: Sequence[str]) -> bool:
    return any((set(answer_key(answer)) - _SLIGHT) & set(answer_key(other)) for other in others)


def judge_cases(
    cases: Sequence[Case], judge: Judge, folder: Path, progress: Progress
) -> tuple[list[Verdict], list[str]]:
    """The verdicts, and the cause of each failed call. References are cached in `folder`; failures are not."""
    cache = folder / f"references-{digest(judge.name)}.jsonl"
    known: dict[str, list[str]] = {}
    for line in cache.read_bytes().splitlines() if cache.exists() else []:
        with suppress(ValueError):  # torn by a kill, so it is judged again
            known |= json.loads(line)
    pending = list({c.key: Reading(c.question, c.evidence) for c in cases if c.evidence and c.key not in known}.items())
    failures: list[str] = []
    if pending:
        progress.stage("Judging", len(pending))
    for start in range(0, len(pending), BATCH):
        keys, readings = zip(*pending[start : start + BATCH], strict=True)
        replies = dict(zip(keys, judge.references(readings), strict=True))
        fresh = {key: reply for key, reply in replies.items() if not isinstance(reply, Outage)}
        failures += [str(reply) for reply in replies.values() if isinstance(reply, Outage)]
        if not fresh:  # a lasting outage
            failures += failures[-1:] * len(pending[start + BATCH :])
            break
        write_durably(cache, b"\n" + json_line(fresh), "ab")
        known |= fresh
        progress.advance(len(keys))
    return [verdict(case, known.get(case.key, [])) for case in cases], failures
