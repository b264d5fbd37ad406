"""Score checkpoints, or an untrained model, on files of questions."""

from collections.abc import Sequence
from contextlib import ExitStack
from itertools import combinations
from pathlib import Path
from typing import Any

from outfold.agents.rollout import Agent
from outfold.analysis.scoring import Prediction, compare, summarise
from outfold.analysis.suites import paper_suite, sample
from outfold.api.documents import THIS_MACHINE, opened_index, report_skips
from outfold.api.solver import Solver, make_agent, predict
from outfold.config import Config, CorpusSettings, override
from outfold.corpus import Skipped, read_questions
from outfold.engine.engine import Engine
from outfold.errors import UserError, exists
from outfold.progress import Progress
from outfold.records import Question
from outfold.retrieval import Index
from outfold.retrieval.choice import choose_search
from outfold.runs import BASE, Run, is_run
from outfold.runs.journal import write_rows
from outfold.training.trial import choose_decoding

Paths = str | Path | Sequence[str | Path]


def questions_of(path: str | Path, settings: CorpusSettings, progress: Progress) -> list[Question]:
    skipped: list[Skipped] = []
    questions = read_questions(Path(path), settings, skipped)
    report_skips(skipped, progress)
    return questions


def evaluate(
    target: str | Path,
    questions: Paths = (),
    *,
    at: str | Sequence[str] = (),
    limit: int | None = None,
    suite: str | Path | None = None,
    corpus: str | Path | None = None,
    seed: int = 0,
    predictions: str | Path | None = None,
    settings: dict[str, Any] | None = None,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Score a run, or a model given a `corpus`. The top-level figures are the last checkpoint's mean over the files.

    `at` names checkpoints, or is "all". `limit` draws that many questions from each file, by `seed`.
    """
    progress = progress or Progress()
    run = Run(Path(target)) if is_run(Path(target)) or corpus is None else None
    config = override(run.config if run else Config(), THIS_MACHINE, settings or {})
    names = _checkpoints(run, [at] if isinstance(at, str) else list(at))
    if limit is not None and limit < 1:
        raise UserError(f"The limit must be at least 1; got {limit}.")
    if predictions is not None and (exists(Path(predictions)) or not Path(predictions).absolute().parent.is_dir()):
        raise UserError(f"Cannot write predictions to {predictions}: it exists already, or its folder does not.")
    sets = {} if suite is None else paper_suite(Path(suite), seed)
    for path in [questions] if isinstance(questions, str | Path) else questions:
        sets[str(path)] = questions_of(path, config.corpus, progress)
    if not sets:
        raise UserError("There is nothing to score on. Give --questions FILE, or --suite FOLDER.")
    sets = {name: sample(found, limit, seed) for name, found in sets.items()}

    if corpus is not None:
        choose_search(config, progress)  # a wrong encoder is refused before the corpus is read
    with ExitStack() as stack:
        index = None if corpus is None else stack.enter_context(opened_index(Path(corpus), config.corpus, progress))
        solver = Solver(target, retriever=index, settings=settings, progress=progress) if run else None
        agent = solver.agent if solver else _untrained_agent(str(target), index, config, progress)
        found: dict[str, dict[str, list[Prediction]]] = {}
        for name in names:
            progress.stage(f"Scoring {name}", sum(map(len, sets.values())))
            adapter = solver.adapter(name) if solver else None
            found[name] = {file: predict(agent, adapter, asked, progress) for file, asked in sets.items()}

    if predictions is not None:
        rows = ({"at": name, "file": file} | p.row() for name in names for file in sets for p in found[name][file])
        write_rows(Path(predictions), rows)
    return {"decoding": agent.settings.decoding, **_report(found)}


def _untrained_agent(model: str, index: Index | None, config: Config, progress: Progress) -> Agent:
    assert index is not None
    engine = Engine(model, config.engine)
    return make_agent(engine, index, config, choose_decoding(engine, config)["decoding"], progress)


def _checkpoints(run: Run | None, asked: list[str]) -> list[str]:
    if run is None:
        if set(asked) - {BASE, "all"}:
            raise UserError("A model has no checkpoint but base. Give a run to score others.")
        return [BASE]
    if asked == ["all"]:
        return run.checkpoints
    return sorted({run.checkpoint(name) for name in asked} or {run.checkpoint(None)}, key=run.checkpoints.index)


def _report(found: dict[str, dict[str, list[Prediction]]]) -> dict[str, Any]:
    checkpoints = {
        name: summarise(*sets.values()) | {"files": {file: summarise(part) for file, part in sets.items()}}
        for name, sets in found.items()
    }
    comparisons = [
        {"from": first, "to": second, **compare([*found[first].values()], [*found[second].values()])}
        for first, second in combinations(found, 2)
    ]
    last = next(reversed(checkpoints))
    return {"at": last, **checkpoints[last], "checkpoints": checkpoints, "comparisons": comparisons}
