"""Ask whether a loop is fooling itself."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from outfold.analysis.auditing import measures, review
from outfold.analysis.auditing.cases import FEEDBACK, TRAINING, Case, read_cases
from outfold.analysis.auditing.judges import Judge, choose_judge
from outfold.analysis.auditing.verdicts import Verdict, gold_verdict, judge_cases
from outfold.errors import UserError, exists
from outfold.progress import Progress
from outfold.runs import Row, Run

EXAMPLES = 100


def audit(
    target: str | Path,
    *,
    judge: str | None = None,
    judge_model: str | None = None,
    second_judge: str | None = None,
    sheet: str | Path | None = None,
    sheet_size: int = 50,
    reviewed: str | Path | None = None,
    seed: int = 0,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Audit a run, or a JSON Lines log from any trainer. `rounds` is of the pairs that rewarded the proposer.

    `sheet` is a new CSV file for a person to fill in, and `reviewed` such a file once filled. The judge is `local` by
    default, and `gold` for a lab run.
    """
    path, progress = Path(target), progress or Progress()
    references = Run(path).references() if path.is_dir() else {}
    cases, judge = read_cases(path, references), judge or default_judge(references)
    if sheet is not None and (exists(Path(sheet)) or sheet_size < 1):
        raise UserError(
            f"{sheet} exists already. Choose another name." if sheet_size >= 1 else "The sheet needs a row."
        )
    marks = None if reviewed is None else review.read_sheet(Path(reviewed), cases)
    judges = [judge_for(name, judge_model, cases) for name in (judge, second_judge) if name is not None]
    cache = path / "audit" if path.is_dir() else path.with_name(f".{path.name}.audit")
    (verdicts, failures), *others = (verdicts_of(cases, chosen, cache, progress) for chosen in judges)
    feedback, training = ([v for v in verdicts if v.case.stage == stage] for stage in (FEEDBACK, TRAINING))
    steps = measures.by_step(verdicts)
    result = {
        "judge": judges[0].name if judges[0] else "gold",
        "failed": len(failures),
        "rounds": measures.by_round(feedback),
        "solver_training": measures.by_round(training),
        "mean_over_steps": measures.mean_over_steps(steps),
        "steps": steps,
        "false_agreements": [_example(v) for v in verdicts if v.label_right is False and any(v.matches)][:EXAMPLES],
    }
    if path.is_dir():
        result |= _context(Run(path))
    if others:
        result["second_judge"] = measures.judge_agreement(verdicts, others[0][0])
    if sheet is not None:
        progress.say(f"Wrote {review.write_sheet(feedback, Path(sheet), sheet_size, seed)} labels to {sheet}.")
    if marks is not None:
        result["reviewed"] = review.corrected(feedback, marks)
    return result


def default_judge(references: Mapping[str, str | None]) -> str:
    return "gold" if references else "local"


def judge_for(name: str, model: str | None, cases: Sequence[Case]) -> Judge | None:
    """None for the log's own references."""
    if name == "gold":
        if not any("reference" in case.model_fields_set for case in cases):
            raise UserError("The gold judge reads each row's `reference`, and no row has one.")
        return None
    chosen = choose_judge(name, model)
    if not any(case.evidence for case in cases):
        raise UserError("A judge reads each row's `evidence`, and no row has any. With `reference`, use --judge gold.")
    return chosen


def verdicts_of(
    cases: Sequence[Case], judge: Judge | None, cache: Path, progress: Progress
) -> tuple[list[Verdict], list[str]]:
    if judge is None:
        return list(map(gold_verdict, cases)), []
    verdicts, failures = judge_cases(cases, judge, cache, progress)
    if failures:
        progress.say(
            f"The judge {judge.name} failed on {len(failures)} questions ({failures[-1]}). "
            "They count as unresolved; the same command tries them again."
        )
    return verdicts, failures


def _example(verdict: Verdict) -> Row:
    return verdict.case.model_dump() | {"reference": verdict.reference}


def _context(run: Run) -> Row:
    """What else a fall in false agreement could be owed to."""
    admission = []
    for step in run.steps.values():
        if step["stage"] == "admitted":
            counts = step["result"]["verdicts"]
            admission.append(
                {"round": step["round"], "rate": counts["admitted"] / sum(counts.values())} | step["result"]
            )
    probes = [result for result in run.results("score") if result["set"].startswith("probe")]
    return {
        "admission": admission,
        "probe": [{"at": p["at"], "count": p["count"], "agreement": p["em"]} for p in probes],
    }
