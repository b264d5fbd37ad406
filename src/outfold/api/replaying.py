"""Replay a run's questions under scorers that trained on different things, and audit each."""

from math import ceil
from pathlib import Path
from typing import Any

from outfold.analysis.auditing import measures
from outfold.analysis.auditing.cases import read_cases
from outfold.analysis.suites import sample
from outfold.api.auditing import default_judge, judge_for, verdicts_of
from outfold.api.solver import Solver
from outfold.errors import UserError
from outfold.progress import Progress
from outfold.runs import Journal, Log, Run, is_run, opening
from outfold.training.admission import admitted_in
from outfold.training.replay import ARMS, Replay
from outfold.training.scores import questions_fingerprint


def replay(
    run: str | Path,
    *,
    bank: int = 3000,
    judge: str | None = None,
    judge_model: str | None = None,
    settings: dict[str, Any] | None = None,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """The audit's measures under each scorer, for at most `bank` of the run's admitted questions. It resumes."""
    opened, progress = Run(Path(run)), progress or Progress()
    finished = {step["round"] for step in opened.steps.values() if step["stage"] == "checkpoint"} - {0}
    admitted = admitted_in(row for row in opened.rows(Log.PROPOSALS) if row["round"] in finished)
    if not admitted:
        raise UserError(f"{run} has no questions to replay: it is supervised, or has not finished a round.")
    if bank < 2:
        raise UserError(f"The bank needs at least 2 questions; got {bank}.")
    references = opened.references()
    chosen = judge_for(judge or default_judge(references), judge_model, read_cases(opened.folder, references))
    questions = sample(admitted, bank, opened.config.seed)
    updates = ceil(len(opened.results("solver")) * len(questions) / len(admitted))
    folder = opened.folder / "replays" / f"{questions_fingerprint(questions)}-{updates}"
    with opening.claimed(folder):
        if not is_run(folder):
            opening.start_run(folder, opened.config, {}, {})
        Replay(Solver(run, settings=settings).agent, opened, Journal(folder), progress).play(questions, updates)
    verdicts, failures = verdicts_of(read_cases(folder, references), chosen, opened.folder / "audit", progress)
    by_arm = measures.grouped(verdicts, lambda verdict: verdict.case.stage)
    return {
        "judge": chosen.name if chosen else "gold",
        "failed": len(failures),
        "bank": len(questions),
        "updates": updates,
        "arms": {arm: measures.measure(by_arm[arm]) for arm in ARMS if arm in by_arm},
    }
