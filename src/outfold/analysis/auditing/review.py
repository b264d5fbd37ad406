"""A random sample of labels for a person to check, and the correction that their answers give to false agreement.

Only a label that some response matched can be a false agreement, so the sheet is drawn from those. Over all pairs,

    corrected = the judge's false agreements + (mean of reviewer - judge in the sample) * number of such labels

which is unbiased whatever the judge's errors, and counts the pairs that it left unresolved.
"""

import csv
import io
from collections.abc import Sequence
from pathlib import Path
from random import Random

from outfold.analysis.auditing.cases import Case, digest
from outfold.analysis.auditing.measures import clusters, grouped
from outfold.analysis.auditing.verdicts import Verdict
from outfold.analysis.statistics import Estimate, estimate
from outfold.corpus import read_rows
from outfold.errors import UserError
from outfold.runs import Row
from outfold.runs.journal import write_durably

COLUMN = "label_correct"
_MARKS = dict.fromkeys(("yes", "y", "true", "1", "right"), True) | dict.fromkeys(
    ("no", "n", "false", "0", "wrong"), False
)


def _row_id(case: Case) -> str:
    return f"case-{digest(case.round, case.step, case.key, case.label)[:12]}"


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that begins like a formula, and turn 007 or 3/4 into a number or a date."""
    return cell if cell[:1].isalpha() or not cell else f"'{cell}"


def write_sheet(verdicts: Sequence[Verdict], path: Path, size: int, seed: int) -> int:
    """The judge's verdicts are left out, so that they cannot lead the reviewer. Returns the number of rows."""
    cases = list({_row_id(v.case): v.case for v in verdicts if any(v.matches)}.values())
    drawn = Random(seed).sample(cases, min(size, len(cases)))
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_ALL)
    writer.writerow(["id", "source", "evidence", "question", "label", COLUMN])
    for case in drawn:
        writer.writerow(
            [_row_id(case), *map(_as_text, (case.source or "", case.evidence or "", case.question, case.label)), ""]
        )
    write_durably(path, text.getvalue().encode("utf-8-sig", errors="backslashreplace"))
    return len(drawn)


def read_sheet(path: Path, cases: Sequence[Case]) -> dict[str, bool]:
    """Whether each reviewed label is right. Rows left blank are passed over."""
    known, marks = set(map(_row_id, cases)), {}
    for line, row in read_rows(path):
        if not (mark := str(row.get(COLUMN) or "").strip().lower()):
            continue
        if mark not in _MARKS:
            raise UserError(f"{path}, line {line}: {COLUMN} is {mark!r}. Write yes or no, or leave it blank.")
        if row.get("id") not in known:
            raise UserError(f"{path}, line {line}: the id {row.get('id')!r} is not from this run or log.")
        marks[row["id"]] = _MARKS[mark]
    if not marks:
        raise UserError(f"{path} has no yes or no in a column named {COLUMN}.")
    return marks


def corrected(verdicts: Sequence[Verdict], marks: dict[str, bool]) -> list[Row]:
    rounds = grouped(verdicts, lambda verdict: verdict.case.round)
    return [{"round": number, **_corrected(group, marks)} for number, group in rounds.items()]


def _corrected(verdicts: Sequence[Verdict], marks: dict[str, bool]) -> Row:
    matched = [verdict for verdict in verdicts if any(verdict.matches)]
    sample = [verdict for verdict in matched if _row_id(verdict.case) in marks]
    if len(sample) < 2:
        return {"reviewed": len(sample), "false_agreement": None, "interval": None}
    pairs = [
        (cluster, v, match) for v, cluster in zip(verdicts, clusters(verdicts), strict=True) for match in v.matches
    ]
    judged = estimate([float(match and v.label_right is False) for _, v, match in pairs], [pair[0] for pair in pairs])
    errors = [float(sum(v.matches) * ((not marks[_row_id(v.case)]) - (v.label_right is False))) for v in sample]
    error, scale = estimate(errors, [None] * len(sample)), len(matched) / len(pairs)
    # A sample in which the judge never erred does not show that it cannot, so allow for one error.
    least = (max(sum(verdict.matches) for verdict in matched) / len(sample)) ** 2
    share = min(max(judged.mean + scale * error.mean, 0.0), 1.0)
    total = Estimate(share, judged.variance + scale**2 * max(error.variance, least), min(judged.clusters, len(sample)))
    low, high = total.interval() or (0.0, 1.0)
    return {"reviewed": len(sample), "false_agreement": share, "interval": [max(low, 0.0), min(high, 1.0)]}
