"""Predictions to reported metrics, alone and in pairs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from outfold.analysis.statistics import Estimate, average, estimate
from outfold.answers import cover_match, exact_match, f1
from outfold.corpus import answers_in, read_rows
from outfold.errors import UserError
from outfold.records import Question
from outfold.text import word_count

Metric = Callable[[str, Sequence[str]], float]
METRICS: dict[str, Metric] = {"em": exact_match, "f1": f1, "cover_em": cover_match}


@dataclass(frozen=True, slots=True)
class Prediction:
    question: Question
    answer: str
    searches: int | None = None

    def row(self) -> dict[str, Any]:
        asked = {"question": self.question.text, "answers": list(self.question.answers), "source": self.question.source}
        return asked | {"prediction": self.answer, "searches": self.searches}

    @classmethod
    def from_row(cls, row: Mapping[str, Any]) -> Prediction:
        question = Question(row["question"], tuple(row["answers"]), row["source"])
        return cls(question, row["prediction"], row["searches"])


def _values(predictions: Sequence[Prediction], metric: Metric) -> list[float]:
    return [metric(prediction.answer, prediction.question.answers) for prediction in predictions]


def _estimate(values: Sequence[float], predictions: Sequence[Prediction]) -> Estimate:
    return estimate(values, [prediction.question.source for prediction in predictions])


def summarise(*sets: Sequence[Prediction]) -> dict[str, Any]:
    """The metrics of one set of predictions, or the plain mean over several sets."""
    estimates = {
        name: average([_estimate(_values(part, metric), part) for part in sets]) for name, metric in METRICS.items()
    }
    searches = [[p.searches for p in part if p.searches is not None] for part in sets]
    return {
        "count": sum(map(len, sets)),
        **{name: found.mean for name, found in estimates.items()},
        "answer_words": fmean(fmean(word_count(p.answer) for p in part) for part in sets),
        "searches": fmean(map(fmean, searches)) if all(searches) else None,
        "intervals": {name: found.share_interval() for name, found in estimates.items()},
    }


def compare(first: Sequence[Sequence[Prediction]], second: Sequence[Sequence[Prediction]]) -> dict[str, Any]:
    """How far `second` is above `first` on the same sets of questions, with paired intervals."""
    gains = {}
    for name, metric in METRICS.items():
        parts = []
        for before, after in zip(first, second, strict=True):
            pairs = zip(_values(before, metric), _values(after, metric), strict=True)
            found = _estimate([new - old for old, new in pairs], after)
            # That no answer changed does not show that none could, so allow for one.
            parts.append(replace(found, variance=found.variance or 1 / len(after) ** 2))
        gain = average(parts)
        interval = gain.interval()
        gains[name] = {"difference": gain.mean, "interval": interval and [max(interval[0], -1), min(interval[1], 1)]}
    return gains


def score(file: str | Path) -> dict[str, Any]:
    """Score rows of {"prediction", "answers": [...]}. An optional "source" clusters the intervals."""
    predictions = []
    for number, row in read_rows(Path(file)):
        where = f"{file}, row {number}"
        if missing := [name for name in ("prediction", "answers") if name not in row]:
            raise UserError(f"{where}: there is no {' or '.join(map(repr, missing))}. Found: {', '.join(row)}.")
        if not (answers := tuple(answers_in(row["answers"]))):
            raise UserError(f"{where}: 'answers' is empty.")
        if isinstance(row["prediction"], list | dict):
            raise UserError(f"{where}: 'prediction' must be one answer, not several.")
        source = None if row.get("source") in (None, "") else str(row["source"])
        searches = row.get("searches") if isinstance(row.get("searches"), int) else None
        answer = "" if row["prediction"] is None else str(row["prediction"])
        predictions.append(Prediction(Question("", answers, source), answer, searches))
    if not predictions:
        raise UserError(f"{file} has no rows to score.")
    return summarise(predictions)
