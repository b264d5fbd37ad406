"""Seeded samples of question files, and the paper's 1,325-question suite."""

from collections.abc import Sequence
from pathlib import Path
from random import Random

from outfold.corpus import read_questions
from outfold.errors import UserError
from outfold.records import Question
from outfold.seeds import derive_seed

SUITE = {"nq": 200, "triviaqa": 200, "popqa": 200, "hotpotqa": 200, "2wiki": 200, "musique": 200, "bamboogle": 125}


def sample(questions: Sequence[Question], limit: int | None, seed: int) -> list[Question]:
    """At most `limit` questions, in their order. A smaller sample with the same seed is part of a larger one."""
    places = list(range(len(questions)))
    Random(derive_seed(seed, "sample")).shuffle(places)
    return [questions[place] for place in sorted(places[:limit])]


def paper_suite(folder: Path, seed: int) -> dict[str, list[Question]]:
    """`folder` has one file for each benchmark, whose name begins with the benchmark's."""
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder. The suite needs one with a file for each of: {', '.join(SUITE)}.")
    suite = {}
    for name, size in SUITE.items():
        found = [path for path in sorted(folder.iterdir()) if path.name.lower().startswith(name)]
        if len(found) != 1:
            raise UserError(
                f"The suite needs one file in {folder} whose name begins with {name!r}; found {len(found)}."
            )
        questions = read_questions(found[0])
        if len(questions) < size:
            raise UserError(f"The suite takes {size} questions from {found[0]}, which has {len(questions)}.")
        suite[name] = sample(questions, size, seed)
    return suite
