"""What is audited: a question, its label and its responses, from a run or from any trainer's log."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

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


def read_cases(target: Path) -> list[Case]:
    """Those with responses. An auxiliary solver's own training is no part of the audit."""
    cases = map(Case.model_validate, Run(target).rows(Log.EPISODES)) if target.is_dir() else _logged(target)
    kept = [case for case in cases if case.responses and not case.stage.startswith("auxiliary")]
    if not kept:
        raise UserError(f"{target} holds no question with responses.")
    return kept


def _logged(path: Path) -> Iterator[Case]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(file, 1):
                if line.strip():
                    yield _parse(line, f"{path}, line {number}")
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(f"Cannot read {path} as JSON Lines: {error}") from error


def _parse(line: str, where: str) -> Case:
    try:
        case = Case.model_validate(json.loads(line, parse_float=str))  # a label of 1.10 stays as written
    except ValidationError as error:
        problem = error.errors()[0]
        raise UserError(f"{where}: {'.'.join(map(str, problem['loc'])) or 'the row'}: {problem['msg']}.") from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{where}: not valid JSON ({error}).") from error
    if case.stage not in (FEEDBACK, TRAINING) and not case.stage.startswith("auxiliary"):
        raise UserError(f"{where}: stage is {case.stage!r}. Leave it out, or give {FEEDBACK!r} or {TRAINING!r}.")
    return case
