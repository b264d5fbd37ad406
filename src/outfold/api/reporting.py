"""Write the report on one run, or several."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from outfold.analysis.reporting.page import render, verdict
from outfold.api.auditing import audit
from outfold.errors import UserError, exists
from outfold.progress import Progress
from outfold.runs import Run
from outfold.runs.journal import write_durably

SIGNATURE = b"<title>outfold report</title>"


def report(
    runs: str | Path | Sequence[str | Path],
    out: str | Path = "report.html",
    *,
    judge: str | None = None,
    judge_model: str | None = None,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Audit the runs, reusing cached verdicts, and write one HTML page. Only an earlier report is overwritten."""
    opened, path = [Run(Path(run)) for run in ([runs] if isinstance(runs, str | Path) else runs)], Path(out)
    if exists(path) and not (path.is_file() and SIGNATURE in path.read_bytes()):
        raise UserError(f"{out} exists and is not a report. Choose another --out.")
    audits = [audit(run.folder, judge=judge, judge_model=judge_model, progress=progress) for run in opened]
    write_durably(path, render(opened, audits).encode(errors="backslashreplace"))
    return {
        "out": str(out),
        "verdicts": {str(run.folder): verdict(a["rounds"]) for run, a in zip(opened, audits, strict=True)},
    }
