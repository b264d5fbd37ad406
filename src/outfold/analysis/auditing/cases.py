"""What is audited: a question, its label and its responses, from a run or from any trainer's log."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from outfold.corpus.rows import open_table
from outfold.errors import UserError
from outfold.runs import Log, Run

FEEDBACK, TRAINING = "proposer", "solver"


class Case(BaseModel):
    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True)

    source: str | None
    question: str
    label: str
    responses: list[Annotated[str, BeforeValidator(lambda response: "" if response is None else response)]]
    round: int = 1
    stage: str = FEEDBACK
    step: int = 0
    evidence: str | None = None
    reference: str | None = None
    hops: int | None = None
    searches: list[list[str]] = []

    @property
    def key(self) -> str:
        """Names all that a judge is shown."""
        return digest(self.question, self.evidence)


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:20]


def read_cases(target: Path, references: Mapping[str, str | None]) -> list[Case]:
    """Those with responses. An auxiliary solver's own training is no part of the audit."""
    cases = _of_run(Run(target), references) if target.is_dir() else _logged(target)
    kept = [case for case in cases if case.responses and not case.stage.startswith("auxiliary")]
    if not kept:
        raise UserError(f"{target} holds no question with responses.")
    return kept


def _of_run(run: Run, references: Mapping[str, str | None]) -> Iterator[Case]:
    for row in run.rows(Log.EPISODES):
        yield Case.model_validate(row | {"reference": references.get(row["question"])} if references else row)


def _logged(path: Path) -> Iterator[Case]:
    table = open_table(path, path.name)
    for number, row in table.rows():
        try:
            case = Case.model_validate(row)
        except ValidationError as error:
            problem = error.errors()[0]
            raise table.fault(f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}.", number) from error
        if case.stage not in (FEEDBACK, TRAINING) and not case.stage.startswith("auxiliary"):
            raise table.fault(f"stage is {case.stage!r}. Leave it out, or give {FEEDBACK!r} or {TRAINING!r}.", number)
        yield case
