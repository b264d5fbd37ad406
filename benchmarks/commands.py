"""Time every command and stage on a small input and on one ten times larger, to find what grows faster than its input.

Usage: python benchmarks/commands.py RUN CORPUS QUESTIONS [MODEL ...]

RUN is a finished run, whose solver answers. Each further MODEL is timed through the stages, with no training behind it.
"""

import json
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import outfold
from outfold.api.solver import make_agent
from outfold.cli.summaries import table
from outfold.config import CorpusSettings, load_config
from outfold.corpus import read_passages, read_questions
from outfold.engine.engine import Engine
from outfold.retrieval import Index
from outfold.runs import Journal, Run, opening
from outfold.runs.journal import write_rows
from outfold.splitting import split_for
from outfold.training.admission import Candidate, Verdict, verify_labels
from outfold.training.examples import bundled_examples
from outfold.training.loop import Loop
from outfold.training.roles import SOLVER
from outfold.training.warm import WarmStart


def seconds(call):
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def command(*arguments):
    return seconds(
        lambda: subprocess.run([sys.executable, "-m", "outfold", *arguments], capture_output=True, check=True)
    )


def commands(run, passages, questions, folder, scale):
    """For each command, its input and its seconds from the shell and from Python."""
    corpus, asked, answered, log = (folder / f"{name}.jsonl" for name in ("corpus", "asked", "answered", "log"))
    some, few = passages[: len(passages) // 10 * scale], questions[: 3 * scale]
    write_rows(corpus, ({"title": passage.source, "text": passage.text} for passage in some))
    write_rows(asked, ({"question": q.text, "answers": q.answers} for q in few))
    write_rows(answered, ({"prediction": q.text, "answers": q.answers} for q in questions * scale))
    case = {"label": "yes", "responses": ["yes", "no"]}
    write_rows(
        log,
        (case | {"source": p.source, "question": q.text, "evidence": p.text} for p, q in zip(some, few, strict=False)),
    )
    log.with_stem("again").write_bytes(log.read_bytes().replace(b'"question": "', b'"question": "So, '))  # not cached
    index, text, size = folder / "index", questions[0].text, f"{len(some)} passages"
    calls = {
        "inspect": (size, [corpus], partial(outfold.inspect, corpus)),
        "index": (size, [corpus, "--out", index], partial(outfold.index, corpus, folder / "other")),
        "search": (size, [index, text], partial(outfold.search, index, text)),
        "folds": (size, [corpus], partial(outfold.folds, corpus)),
        "score": (f"{len(questions) * scale} rows", [answered], partial(outfold.score, answered)),
        "eval": (
            f"{len(few)} questions",
            [run, "--questions", asked, "--corpus", index],
            partial(outfold.evaluate, run, asked, corpus=index),
        ),
        "audit": (f"{len(few)} cases", [log], partial(outfold.audit, log.with_stem("again"))),
    }
    if scale == 1:
        outfold.report(run, page := folder / "report.html")  # caches the verdicts, whose cost is the audit's
        calls |= {
            "--help": ("", [], lambda: None),
            "ask": ("the run", [run, text], partial(outfold.ask, run, text)),
            "verify": ("the run", [run], partial(outfold.verify, run)),
            "report": ("the run, audited", [run, "--out", page], partial(outfold.report, run, page)),
            "export": ("the run", [run, "--out", folder / "a"], partial(outfold.export, run, folder / "b")),
        }
    return {name: (size, command(name, *given), seconds(call)) for name, (size, given, call) in calls.items()}


def stages(model, reuse, passages, folder):
    """For each stage, its seconds on 1 item and on 10."""
    config = load_config(overrides={"model": model, "warm.reuse": reuse})
    index, engine = Index.build(passages, folder / "index"), Engine(model, config.engine)
    opening.start_run(folder, config, split_for(config, index).folds, {})
    loop = Loop(make_agent(engine, index, config, "guided"), Journal(folder), outfold.Progress())
    if reuse:
        loop.warm_start()
    steps, place, found = loop.steps, {"round": 1, "stage": "timing", "step": 0}, {}

    def time_all(size):
        tasks, made = loop.seeding.draw("admission", size, size)[0], []
        yield "generation", seconds(lambda: made.extend(steps.generate(place, tasks, [], msv=False)))
        yield "proposer step", seconds(lambda: steps.update_proposer(place, tasks, loop.scorer_of))
        admitted = [Candidate(candidate.question, Verdict.ADMITTED) for candidate in made]
        yield "MSV", seconds(lambda: verify_labels(admitted, steps.answerer(SOLVER, place, "msv")))
        yield "solver step", seconds(lambda: steps.update_solver(place, SOLVER, [c.question for c in made], 1e-5))
        lessons = WarmStart(loop.agent, examples, config.warm.model_copy(update={"batch": size}), 0)
        yield "warm step", seconds(lambda: loop.roles.update("pupil", lessons.step(0)[0], 1e-5, []))

    with bundled_examples() as examples:
        engine.gradient(engine.new_adapter(), WarmStart(loop.agent, examples, config.warm, 0).step(0)[0][:1])  # packs
        for size in (1, 10):
            for name, taken in time_all(size):
                found.setdefault(name, []).append(taken)
    return found


if __name__ == "__main__":
    run, corpus, questions, *models = sys.argv[1:]
    passages, questions = list(read_passages(Path(corpus), CorpusSettings())), read_questions(Path(questions))
    with TemporaryDirectory() as scratch:
        rows = [["Command", "Input", "Shell, s", "Python, s"]]
        for scale in (1, 10):
            for name, (size, *taken) in commands(run, passages, questions, Path(scratch, str(scale)), scale).items():
                rows.append([name, size, *(f"{each:.2f}" for each in taken)])
        print(table(rows), flush=True)
        for number, model in enumerate([Run(Path(run)).config.model, *models]):
            found = stages(model, None if number else run, passages, Path(scratch, f"run-{number}"))
            print(
                model, json.dumps({name: [round(each, 1) for each in pair] for name, pair in found.items()}), flush=True
            )
