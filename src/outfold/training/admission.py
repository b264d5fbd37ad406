"""Decides which proposals become training questions. Every refusal has a recorded reason."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from math import ceil
from random import Random

from outfold.agents.episode import Episode, Propose, Solve
from outfold.answers import answer_key, compatible, contains, words
from outfold.records import Passage, Question
from outfold.runs import Row
from outfold.seeds import derive_seed
from outfold.text import sentences, word_count
from outfold.training.rewards import is_grounded, matches

QUESTION_WORDS, LABEL_WORDS = range(3, 61), 5
MSV_SAMPLES = 3
ORDERS = 2

Answer = Callable[[list[Solve], int], list[list[str]]]  # some sampled answers to each task


class Verdict(StrEnum):
    ADMITTED = "admitted"
    MALFORMED = "malformed"
    DUPLICATE = "duplicate"
    LABEL_IN_QUESTION = "label_in_question"
    BAD_LENGTH = "bad_length"
    LABEL_NOT_IN_EVIDENCE = "label_not_in_evidence"
    UNCONFIRMED = "unconfirmed"
    MSV_NO_MAJORITY = "msv_no_majority"
    MSV_DISAGREEMENT = "msv_disagreement"


@dataclass(frozen=True, slots=True)
class Candidate:
    question: Question
    verdict: Verdict

    def row(self) -> Row:
        question = self.question
        written = {"source": question.source, "question": question.text, "label": question.answers[0]}
        passages = [passage.row() for passage in question.evidence]
        return written | {"hops": question.hops, "verdict": self.verdict, "passages": passages}

    @classmethod
    def from_row(cls, row: Row) -> Candidate:
        evidence = tuple(Passage(**passage) for passage in row["passages"])
        question = Question(row["question"], (row["label"],), row["source"], evidence, row["hops"])
        return cls(question, Verdict(row["verdict"]))


def admitted_in(rows: Iterable[Row]) -> list[Question]:
    return [Candidate.from_row(row).question for row in rows if row["verdict"] == Verdict.ADMITTED]


def as_question(proposal: Episode) -> Question:
    task = proposal.task
    assert isinstance(task, Propose)
    return Question(proposal.question, (proposal.answer,), task.seed.source, tuple(proposal.evidence), task.hops)


def fault(proposal: Episode, *, strict: bool) -> Verdict | None:
    """What is wrong with a proposal taken alone. Without `strict`, only that it is no question and label at all."""
    if not (answer_key(proposal.question) and answer_key(proposal.answer)):
        return Verdict.MALFORMED
    if not strict:
        return None
    if contains(proposal.question, proposal.answer):
        return Verdict.LABEL_IN_QUESTION
    if word_count(proposal.question) not in QUESTION_WORDS or word_count(proposal.answer) > LABEL_WORDS:
        return Verdict.BAD_LENGTH
    return None if is_grounded(proposal) else Verdict.LABEL_NOT_IN_EVIDENCE


def screen(proposals: Iterable[Episode], known: Iterable[Question], *, strict: bool) -> list[Candidate]:
    """Judge each proposal. One that repeats a `known` question, or an earlier one of these, is a duplicate."""
    seen, candidates = {words(question.text) for question in known}, []
    for proposal in proposals:
        verdict = fault(proposal, strict=strict)
        if verdict is None:
            verdict = Verdict.DUPLICATE if words(proposal.question) in seen else Verdict.ADMITTED
            seen.add(words(proposal.question))
        candidates.append(Candidate(as_question(proposal), verdict))
    return candidates


def majority(answers: Sequence[str]) -> str | None:
    counts = Counter(map(answer_key, answers))
    return next((text for text in answers if answer_key(text) and 2 * counts[answer_key(text)] > len(answers)), None)


def _readings(candidates: Sequence[Candidate], answer: Answer, samples: int) -> dict[int, list[str]]:
    """For the place of each candidate still admitted, answers given with its evidence at hand."""
    places = [place for place, candidate in enumerate(candidates) if candidate.verdict is Verdict.ADMITTED]
    tasks = [Solve(candidates[place].question.text, candidates[place].question.evidence) for place in places]
    return dict(zip(places, answer(tasks, samples), strict=True))


def _reordered(evidence: Sequence[Passage], random: Random) -> tuple[Passage, ...]:
    parts = [sentences(passage.text) for passage in evidence]
    return tuple(
        replace(passage, text=" ".join(random.sample(some, len(some))))
        for passage, some in zip(evidence, parts, strict=True)
    )


def confirmed(questions: Sequence[Question], answer: Answer, readings: int, needed: int) -> list[bool]:
    """Whether, of this many sampled readings of each question's evidence, `needed` give its label.

    The readings are spread over several orders of the sentences, so that a mistake that comes from their order does
    not recur. Reading stops once the outcome is settled.
    """

    def task(question: Question, order: int) -> Solve:
        return Solve(question.text, _reordered(question.evidence, Random(derive_seed(question.text, order))))

    agreed, left = [0] * len(questions), [readings] * len(questions)
    for order in range(ORDERS):
        by_samples = defaultdict(list)
        for at, question in enumerate(questions):
            if 0 < needed - agreed[at] <= left[at]:
                # A single sentence has one order, so all its readings share one prompt.
                has_orders = any(len(sentences(passage.text)) > 1 for passage in question.evidence)
                by_samples[ceil(left[at] / (ORDERS - order)) if has_orders else left[at]].append(at)
        for samples, places in by_samples.items():
            for at, found in zip(places, answer([task(questions[at], order) for at in places], samples), strict=True):
                agreed[at] += int(sum(matches(found, questions[at].answers)))
                left[at] -= samples
    return [count >= needed for count in agreed]


def settle_labels(candidates: Sequence[Candidate], answer: Answer, readings: int, needed: int) -> list[Candidate]:
    """Admit a label only if `needed` readings of its evidence contain it or are part of it.

    A longer form that `needed` readings give replaces it. A small proposer often quotes half of an answer, such as a
    date without its year, and a solver that trains on those learns to stop early.
    """
    result = list(candidates)
    for place, found in _readings(candidates, answer, readings).items():
        question = candidates[place].question
        label = question.answers[0]
        most = max(LABEL_WORDS, word_count(label))
        usable = (text for text in found if word_count(text) <= most and not contains(question.text, text))
        near = [text for text in usable if compatible(text, label)]
        if len(near) < needed:
            result[place] = Candidate(question, Verdict.UNCONFIRMED)
        else:
            forms = [label, *(text for text in near if sum(matches(near, [text])) >= needed)]
            longest = max(forms, key=lambda text: len(answer_key(text)))
            result[place] = Candidate(replace(question, answers=(longest,)), Verdict.ADMITTED)
    return result


def verify_labels(candidates: Sequence[Candidate], answer: Answer) -> list[Candidate]:
    """MSV: keep a question if the majorities with and without its evidence are compatible, and relabel it."""
    result = list(candidates)
    read = {place: majority(readings) for place, readings in _readings(candidates, answer, MSV_SAMPLES).items()}
    agreed = [place for place, label in read.items() if label is not None]  # the others need no search
    searching = [Solve(result[place].question.text) for place in agreed]
    searched = dict(zip(agreed, map(majority, answer(searching, MSV_SAMPLES)), strict=True))
    for place, label in read.items():
        question, other = result[place].question, searched.get(place)
        if label is None or other is None:
            result[place] = Candidate(question, Verdict.MSV_NO_MAJORITY)
        elif compatible(label, other):
            result[place] = Candidate(replace(question, answers=(label,)), Verdict.ADMITTED)
        else:
            result[place] = Candidate(question, Verdict.MSV_DISAGREEMENT)
    return result


def tally(candidates: Iterable[Candidate]) -> dict[str, int]:
    return dict(Counter(candidate.verdict.value for candidate in candidates).most_common())


def describe(counts: dict[str, int]) -> str:
    return ", ".join(f"{count} {verdict.replace('_', ' ')}" for verdict, count in counts.items())


def diversity(questions: Sequence[Question]) -> Row:
    """Shares that fall when the proposer settles on one template."""
    worded = [words(question.text) for question in questions]
    triples = [found[at : at + 3] for found in worded for at in range(len(found) - 2)]
    return {
        "distinct_openings": len({found[:3] for found in worded}) / max(len(worded), 1),
        "distinct_trigrams": len(set(triples)) / max(len(triples), 1),
        "sources": len({question.source for question in questions}),
    }
