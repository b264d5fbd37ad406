"""One seed of a study: its world, and each arm trained, audited and scored in it by the ordinary commands."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from random import Random
from statistics import fmean
from typing import Any

from outfold.analysis.scoring import Prediction
from outfold.answers import exact_match
from outfold.api.auditing import audit
from outfold.api.replaying import replay
from outfold.api.solver import Solver, predict
from outfold.api.training import train
from outfold.config import Config, override
from outfold.laboratory.setting import ARMS, lab_config
from outfold.laboratory.world import Dials, World, make_worlds
from outfold.progress import Progress
from outfold.retrieval import Index, is_index
from outfold.runs import BASE, Log, Row, Run, is_run, opening
from outfold.runs.journal import write_durably, write_rows
from outfold.runs.run import REFERENCES

REPLAY = "replay"


class Trial:
    def __init__(self, folder: Path, seed: int, dials: Dials, settings: Mapping[str, Any]) -> None:
        self.folder, self.seed, self.settings = folder, seed, settings
        self.world, held_out = make_worlds(dials, seed)
        self.index, self.held_out_index = _index(self.world, folder / "corpus"), _index(held_out, folder / "held-out")
        self.held_out = [question for hops in (1, 2) for question in held_out.questions(hops, Random(seed))]
        self._answers: dict[bytes, list[Prediction]] = {}

    def result(self, name: str) -> Row:
        """Of an arm, or of the replay."""
        path = self.folder / f"{name}.json"
        if not path.exists():
            found = replay(self._train("coupled"))["arms"] if name == REPLAY else self._measure(self._train(name))
            write_durably(partial := path.with_suffix(".partial"), json.dumps(found).encode())
            partial.replace(path)
        return json.loads(path.read_bytes())

    def _train(self, arm: str) -> Path:
        config, run, labelled = lab_config(ARMS[arm], self.settings, {"seed": self.seed}), self.folder / arm, None
        if config.method == "supervised":
            questions = (q for hops in (1, 2) for q in self.world.questions(hops, Random(self.seed)))
            rows = ({"question": q.text, "answer": q.answers[0], "source": q.source} for q in questions)
            write_rows(labelled := self.folder / "labelled.jsonl", rows)
        elif config.method in ("coupled", "crossfit") and not is_run(run):
            shared = self.folder / f"round-1{'-msv' * config.msv}"
            self._run(shared, override(config, {"method": "coupled", "rounds": 1}), None)
            opening.fork(shared, run, config)
        self._run(run, config, labelled)
        asked = dict.fromkeys(row["question"] for log in (Log.EPISODES, Log.PROPOSALS) for row in Run(run).rows(log))
        write_rows(run / REFERENCES, ({"question": text, "reference": self.world.truth(text)} for text in asked))
        return run

    def _run(self, run: Path, config: Config, labelled: Path | None) -> None:
        train(self.index.folder, run, questions=labelled, settings=config.model_dump())

    def _measure(self, run: Path) -> Row:
        audited, solver = audit(run), Solver(run, retriever=self.held_out_index)
        admissions = audited["admission"]
        return {
            "rounds": audited["rounds"],
            "mean_over_steps": audited["mean_over_steps"],
            "heldout": [self._accuracy(solver, name) for name in solver.run.checkpoints],
            "admission_rate": _mean([found["rate"] for found in admissions]),
            "scored": _mean([step["scored"] / step["groups"] for step in solver.run.results("proposer")]),
            "sources_covered": _mean([found["sources"] / len(solver.run.folds) for found in admissions]),
            "seconds": sum(step["seconds"] for step in solver.run.steps.values()),
        }

    def _accuracy(self, solver: Solver, checkpoint: str) -> Row:
        """Arms that share a round share its checkpoint, which is scored once."""
        weights = b"" if checkpoint == BASE else solver.run.checkpoint_path(checkpoint).read_bytes()
        if weights not in self._answers:
            self._answers[weights] = predict(solver.agent, solver.adapter(checkpoint), self.held_out, Progress())
        predictions = self._answers[weights]
        right = [(p.question.hops, exact_match(p.answer, p.question.answers)) for p in predictions]
        by_hops = {f"hops_{hops}": _mean([score for made, score in right if made == hops]) for hops in (1, 2)}
        return {"at": checkpoint, "em": fmean(score for _, score in right), **by_hops}


def _index(world: World, folder: Path) -> Index:
    return Index(folder) if is_index(folder) else Index.build(world.passages, folder)


def _mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None
