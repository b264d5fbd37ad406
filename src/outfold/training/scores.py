"""Scores a run's checkpoints as it goes. Nothing here feeds back into training."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

from outfold.analysis.scoring import Prediction, compare, summarise
from outfold.progress import Progress
from outfold.records import Question
from outfold.runs import Journal, Log, Row
from outfold.seeds import derive_seed

Predict = Callable[[str, Sequence[Question]], list[Prediction]]


class Scores:
    """One set of questions, answered by each checkpoint in turn."""

    def __init__(
        self, name: str, questions: Sequence[Question], journal: Journal, predict: Predict, progress: Progress
    ) -> None:
        self.name, self.questions, self.journal, self.predict, self.progress = (
            name,
            questions,
            journal,
            predict,
            progress,
        )
        # A resumed run may be given other questions, and must not report the old ones.
        self.key = f"{name}-{questions_fingerprint(questions)}"

    def add(self, checkpoint: str, round_number: int) -> None:
        if self.questions:
            self.journal.step("score", round_number, f"{self.key}/{checkpoint}", partial(self._score, checkpoint))

    def _score(self, checkpoint: str) -> Row:
        self.progress.stage(f"Scoring {checkpoint} on the {self.name}", len(self.questions))
        predictions = self.predict(checkpoint, self.questions)
        where = {"set": self.key, "at": checkpoint}
        self.journal.log(Log.PREDICTIONS, (where | prediction.row() for prediction in predictions))
        return where | summarise(predictions)

    def report(self) -> Row | None:
        """Each checkpoint's figures, and how the last compares with those that it started from."""
        found: dict[str, list[Prediction]] = defaultdict(list)
        for row in self.journal.rows(Log.PREDICTIONS):
            if row["set"] == self.key:
                found[row["at"]].append(Prediction.from_row(row))
        if not found:
            return None
        last = self.journal.checkpoints[-1]
        starts = [name for name in found if not name.startswith("round-")]
        return {
            "checkpoints": {name: summarise(found[name]) for name in self.journal.checkpoints if name in found},
            "comparisons": [{"from": name, "to": last, **compare([found[name]], [found[last]])} for name in starts],
        }


def as_agreement(report: Row | None) -> Row | None:
    """A probe's labels are the model's own, so its exact match is agreement, and its other metrics mean nothing."""
    if report is None:
        return None
    checkpoints = {
        name: {"count": figures["count"], "agreement": figures["em"], "interval": figures["intervals"]["em"]}
        for name, figures in report["checkpoints"].items()
    }
    pairs = [{"from": pair["from"], "to": pair["to"], "agreement": pair["em"]} for pair in report["comparisons"]]
    return {"checkpoints": checkpoints, "comparisons": pairs}


def questions_fingerprint(questions: Sequence[Question]) -> str:
    return f"{derive_seed(*((question.text, question.answers, question.source) for question in questions)):014x}"
