"""The commands. A user's mistake exits 2, an outage 3, and a leak found by `verify` 1."""

import io
import json
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import outfold
from outfold.cli import summaries
from outfold.cli.display import Lines, printable, shown
from outfold.config import parse_override
from outfold.errors import Outage, UserError

app = typer.Typer(
    help="Train a search agent from unlabelled documents.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Corpus = Annotated[Path, Argument(metavar="CORPUS", help="A folder, a file, a saved index, or hf:NAME.")]
RunFolder = Annotated[Path, Argument(metavar="RUN", help="A folder that `outfold train` wrote.")]
Json = Annotated[bool, Option("--json", help="Print one JSON value.")]
Set = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change one setting. Repeatable.")]
At = Annotated[str | None, Option(metavar="base|warm|round-N", help="The checkpoint. Default: the last.")]
Judge = Annotated[
    str | None,
    Option(metavar="local|gold|URL", help="Default: local; gold for a lab run. Text leaves only for a URL."),
]
JudgeModel = Annotated[str | None, Option(help="The model to ask for at a judge's URL.")]


def _settings(assignments: list[str] | None) -> dict[str, Any]:
    return dict(map(parse_override, assignments or []))


def _print(result: Any, as_json: bool, summary: Callable[[Any], str]) -> None:
    print(json.dumps(result) if as_json else printable(summary(result)))


@app.command()
def train(
    corpus: Corpus,
    out: Annotated[Path, Option(metavar="RUN", help="The run's folder. The same command resumes it.")],
    model: Annotated[str | None, Option(help="A transformers model, by name or folder. Default: by hardware.")] = None,
    method: Annotated[str | None, Option(metavar="default|crossfit|coupled|supervised")] = None,
    msv: Annotated[bool, Option("--msv", help="Verify each label by several samples.")] = False,
    questions: Annotated[Path | None, Option(help="Scores the run; for supervised, the training set.")] = None,
    preset: Annotated[str, Option(metavar="smoke|quick|standard|paper")] = "standard",
    seed: int | None = None,
    config: Annotated[Path | None, Option(metavar="F.toml", help="Settings, applied after the preset.")] = None,
    assignments: Set = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Show sample questions, time and memory; save nothing.")] = False,
    as_json: Json = False,
) -> None:
    """Train a search agent on a corpus."""
    with shown() as progress:
        result = outfold.train(
            corpus,
            out,
            model=model,
            method=method,
            msv=msv or None,
            questions=questions,
            preset=preset,
            seed=seed,
            config=config,
            settings=_settings(assignments),
            dry_run=dry_run,
            progress=progress,
        )
    if result:  # under torchrun, only the first rank has one
        _print(result, as_json, summaries.forecast if dry_run else summaries.training)


@app.command()
def ask(run: RunFolder, question: str, at: At = None, assignments: Set = None, as_json: Json = False) -> None:
    """Answer a question, with searches and cited passages."""
    result = outfold.ask(run, question, at=at, settings=_settings(assignments), progress=Lines())
    _print(result, as_json, summaries.answer)


@app.command()
def serve(
    run: RunFolder,
    host: Annotated[str, Option(help="Any but a loopback address needs OUTFOLD_SERVE_KEY.")] = "127.0.0.1",
    port: int = 8000,
    at: At = None,
    assignments: Set = None,
) -> None:
    """Offer the agent as an OpenAI-compatible chat endpoint, and its index as /retrieve."""
    outfold.serve(run, host=host, port=port, at=at, settings=_settings(assignments), progress=Lines())


@app.command("eval")
def evaluate(
    target: Annotated[str, Argument(metavar="RUN", help="A run, or a model's name with --corpus.")],
    more: Annotated[list[Path] | None, Argument(metavar="", hidden=True)] = None,  # the files after the first
    questions: Annotated[list[Path] | None, Option(metavar="F...", help="One or more question files.")] = None,
    at: Annotated[list[str] | None, Option(help="base, warm, round-N or all. Several are compared in pairs.")] = None,
    limit: Annotated[int | None, Option(help="Draw this many questions from each file.")] = None,
    suite: Annotated[Path | None, Option(help="Draw the paper's 1,325 questions from this folder.")] = None,
    corpus: Annotated[Path | None, Option(help="Search this, and not the run's own index.")] = None,
    seed: Annotated[int, Option(help="For --limit and --suite.")] = 0,
    predictions: Annotated[Path | None, Option(help="Write every answer to this new JSON Lines file.")] = None,
    assignments: Set = None,
    as_json: Json = False,
) -> None:
    """Score a solver on questions with known answers."""
    with shown() as progress:
        result = outfold.evaluate(
            target,
            [*(questions or []), *(more or [])],
            at=[name.strip() for names in at or [] for name in names.split(",")],
            limit=limit,
            suite=suite,
            corpus=corpus,
            seed=seed,
            predictions=predictions,
            settings=_settings(assignments),
            progress=progress,
        )
    _print(result, as_json, summaries.evaluation)


@app.command()
def score(file: Path, as_json: Json = False) -> None:
    """Score rows of {"prediction", "answers": [...]}."""
    _print(outfold.score(file), as_json, summaries.score)


@app.command()
def verify(run: RunFolder, as_json: Json = False) -> None:
    """Recheck that no solver scored a source it trained on. Exits 1 on a leak."""
    result = outfold.verify(run)
    _print(result, as_json, summaries.verification)
    raise typer.Exit(1 if result["leaks"] else 0)


@app.command()
def audit(
    target: Annotated[Path, Argument(metavar="RUN|LOG", help="A run, or a JSON Lines log from any trainer.")],
    judge: Judge = None,
    judge_model: JudgeModel = None,
    second_judge: Annotated[str | None, Option(metavar="local|gold|URL", help="Report how far it agrees.")] = None,
    sheet: Annotated[Path | None, Option(metavar="F.csv", help="Write a random sample of labels to review.")] = None,
    sheet_size: int = 50,
    reviewed: Annotated[Path | None, Option(metavar="F.csv", help="Correct the result with a filled sheet.")] = None,
    seed: Annotated[int, Option(help="For --sheet.")] = 0,
    as_json: Json = False,
) -> None:
    """Measure how often proposer and solver agree on a wrong answer."""
    with shown() as progress:
        result = outfold.audit(
            target,
            judge=judge,
            judge_model=judge_model,
            second_judge=second_judge,
            sheet=sheet,
            sheet_size=sheet_size,
            reviewed=reviewed,
            seed=seed,
            progress=progress,
        )
    _print(result, as_json, summaries.audit)


@app.command()
def replay(
    run: RunFolder,
    bank: Annotated[int, Option(help="The most questions to keep. Time grows in proportion.")] = 3000,
    judge: Judge = None,
    judge_model: JudgeModel = None,
    assignments: Set = None,
    as_json: Json = False,
) -> None:
    """Keep a run's questions fixed, and vary only what their scorer trained on."""
    with shown() as progress:
        result = outfold.replay(
            run, bank=bank, judge=judge, judge_model=judge_model, settings=_settings(assignments), progress=progress
        )
    _print(result, as_json, summaries.replay)


@app.command()
def lab(
    out: Annotated[Path, Option(metavar="DIR", help="The study's folder. The same command resumes it.")],
    arms: Annotated[str | None, Option(metavar="A,B", help="Default: all.")] = None,
    seeds: Annotated[str, Option(metavar="0-9", help="Numbers and ranges, with commas between.")] = "0-9",
    replay: Annotated[bool, Option("--replay", help="Also replay each seed's coupled run.")] = False,
    assignments: Set = None,
    as_json: Json = False,
) -> None:
    """Compare methods over several seeds, in a made-up world with known truth."""
    with shown() as progress:
        result = outfold.lab(
            out, arms=arms, seeds=seeds, replay=replay, settings=_settings(assignments), progress=progress
        )
    _print(result, as_json, summaries.study)


@app.command()
def report(
    runs: Annotated[list[Path], Argument(metavar="RUN...")],
    out: Annotated[Path, Option(metavar="F.html")] = Path("report.html"),
    judge: Judge = None,
    judge_model: JudgeModel = None,
    as_json: Json = False,
) -> None:
    """Audit runs, and show them side by side on one offline page."""
    with shown() as progress:
        result = outfold.report(runs, out, judge=judge, judge_model=judge_model, progress=progress)
    _print(result, as_json, summaries.report)


@app.command()
def export(
    run: RunFolder,
    out: Annotated[Path, Option(metavar="DIR", help="A new or empty folder.")],
    merge: Annotated[bool, Option("--merge", help="Write a whole model, and not an adapter.")] = False,
    at: At = None,
    as_json: Json = False,
) -> None:
    """Write the solver as a PEFT adapter or a merged model."""
    _print(outfold.export(run, out, merge=merge, at=at), as_json, summaries.export)


@app.command()
def inspect(path: Path, assignments: Set = None, as_json: Json = False) -> None:
    """Show what would be read, and what skipped and why."""
    _print(outfold.inspect(path, settings=_settings(assignments)), as_json, summaries.inspection)


@app.command()
def index(
    corpus: Corpus,
    out: Annotated[Path, Option(metavar="DIR", help="A new or empty folder.")],
    assignments: Set = None,
    as_json: Json = False,
) -> None:
    """Build a search index once, to use as the corpus of other commands."""
    with shown() as progress:
        result = outfold.index(corpus, out, settings=_settings(assignments), progress=progress)
    _print(result, as_json, summaries.index)


@app.command()
def search(corpus: Corpus, query: str, top_k: int = 3, assignments: Set = None, as_json: Json = False) -> None:
    """Try a query."""
    with shown() as progress:
        result = outfold.search(corpus, query, top_k=top_k, settings=_settings(assignments), progress=progress)
    _print(result, as_json, summaries.hits)


@app.command()
def folds(corpus: Corpus, seed: int | None = None, assignments: Set = None, as_json: Json = False) -> None:
    """Show how the sources are split."""
    with shown() as progress:
        result = outfold.folds(corpus, seed=seed, settings=_settings(assignments), progress=progress)
    _print(result, as_json, summaries.folds)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a pipe on Windows cannot take every character
    # Unwind as for Ctrl-C, so that temporary files go.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        app(prog_name="outfold")
    except UserError as error:
        print(printable(f"Error: {error}"), file=sys.stderr)
        sys.exit(2)
    except Outage as error:
        print(
            printable(f"Stopped: {error}\nFinished steps are saved. The same command goes on from there."),
            file=sys.stderr,
        )
        sys.exit(3)
