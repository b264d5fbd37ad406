"""A dry run: one step of each kind in a scratch folder, scaled up to the whole schedule."""

import sys
import time
from collections import Counter
from collections.abc import Callable
from math import ceil

import psutil
import torch

from outfold.agents.episode import Solve
from outfold.errors import UserError
from outfold.records import Question
from outfold.runs import Row
from outfold.training import admission
from outfold.training.admission import Verdict
from outfold.training.loop import Loop
from outfold.training.roles import SOLVER

SAMPLES = 5


def forecast(loop: Loop, scored_questions: int) -> Row:
    """The warm start runs whole, since a small model writes no questions without it."""
    config, steps, journal = loop.config, loop.steps, loop.journal
    place = {"round": 1, "stage": "forecast", "step": 0}
    loop.warm_start()
    setup_seconds, round_seconds = sum(step["seconds"] for step in journal.steps.values()), 0.0
    loop.progress.stage("Trying a few steps", None)
    questions: list[Question] = list(loop.labelled)
    verdicts: dict[str, int] = {}
    if config.method != "supervised":
        tasks, _ = loop.seeding.draw("admission", 0, min(config.admission.batch, config.admission.questions))
        seconds, candidates = _timed(lambda: steps.generate(place, tasks, [], msv=config.msv))
        verdicts = admission.tally(candidates)
        questions = [candidate.question for candidate in candidates if candidate.verdict is Verdict.ADMITTED]
        if not questions:
            raise UserError(f"The dry run admitted no question: {admission.describe(verdicts)}.")
        per_admitted = min(len(tasks) / len(questions), config.admission.attempts)
        round_seconds += seconds / len(tasks) * per_admitted * config.admission.questions
        setup_seconds += seconds / len(tasks) * len(loop.seeding.probe)
        if config.proposer.updates:
            some = tasks[: config.proposer.batch]
            seconds, _ = _timed(lambda: steps.update_proposer(place, some, loop.scorer_of))
            round_seconds += seconds / len(some) * config.proposer.batch * config.proposer.updates
    batch = questions[: config.solver.batch]
    seconds, _ = _timed(lambda: steps.update_solver(place, SOLVER, batch, config.solver.learning_rate))
    auxiliary = config.folds.count * ceil(config.solver.updates * config.solver.auxiliary_budget) * config.cross_fitted
    updates = config.rounds * config.solver.updates + (config.rounds - 1) * auxiliary
    solver_seconds = seconds / len(batch) * config.solver.batch * updates
    seconds, _ = _timed(
        lambda: loop.agent.run(loop.roles.adapter(SOLVER), [Solve(question.text) for question in batch])
    )
    answers = scored_questions * (len(journal.checkpoints) + config.rounds) + len(loop.seeding.probe) * (
        1 + config.rounds
    )
    return {
        "sources": len(journal.folds),
        "passages": len(journal.index),
        "fold_sizes": [size for _, size in sorted(Counter(journal.folds.values()).items())],
        "decoding": loop.agent.settings.decoding,
        "samples": [{"source": q.source, "question": q.text, "label": q.answers[0]} for q in questions[:SAMPLES]],
        "verdicts": verdicts,
        "admission_rate": len(questions) / sum(verdicts.values()) if verdicts else None,
        "seconds": setup_seconds + config.rounds * round_seconds + solver_seconds + seconds / len(batch) * answers,
        "memory_bytes": peak_memory(loop.agent.engine.device),
    }


def _timed[Result](work: Callable[[], Result]) -> tuple[float, Result]:
    started = time.monotonic()
    result = work()
    return time.monotonic() - started, result


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
