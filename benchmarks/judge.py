"""Measure the local judge on public gold answers, and on wrong labels planted in their place.

A wrong label is the gold answer to another question about the same passage where there is one, since that is the
kind of mistake a proposer makes. Otherwise it is two neighbouring words of the passage.

Usage: python benchmarks/judge.py xquad.en.json nq-open-oracle.jsonl.gz [COUNT]
"""

import gzip
import json
import sys
import time
from pathlib import Path
from random import Random

from outfold.analysis.auditing.cases import Case
from outfold.analysis.auditing.judges import LocalJudge, Reading
from outfold.analysis.auditing.verdicts import verdict
from outfold.answers import answer_key, compatible


def xquad(path):
    for article in json.loads(Path(path).read_bytes())["data"]:
        for paragraph in article["paragraphs"]:
            answers = [entry["answers"][0]["text"] for entry in paragraph["qas"]]
            for entry, answer in zip(paragraph["qas"], answers, strict=True):
                yield entry["question"], f"{article['title']}\n{paragraph['context']}", [answer], answers


def natural_questions(path):
    with gzip.open(path) as file:
        for row in map(json.loads, file):
            yield row["question"], f"{row['ctxs'][0]['title']}\n{row['ctxs'][0]['text']}", row["answers"], []


def wrong_label(evidence, answers, others, random):
    words = evidence.split()
    for pool in (others, [" ".join(words[at : at + 2]) for at in range(len(words) - 1)]):
        if wrong := [text for text in pool if answer_key(text) and not any(compatible(text, gold) for gold in answers)]:
            return random.choice(wrong)
    return "none of these"


def measure(judge, rows, count):
    random, started = Random(0), time.monotonic()
    rows = random.sample(list(rows), count)
    references = judge.references([Reading(question, evidence) for question, evidence, *_ in rows])
    result = {"questions": count, "seconds": round(time.monotonic() - started)}
    for kind in ("right", "wrong"):
        said = []
        for (question, evidence, answers, others), found in zip(rows, references, strict=True):
            label = answers[0] if kind == "right" else wrong_label(evidence, answers, others, random)
            said.append(verdict(Case(source=None, question=question, label=label, responses=[]), found).label_right)
        result[f"{kind} labels"] = {
            "called right": said.count(True),
            "called wrong": said.count(False),
            "unresolved": said.count(None),
        }
    return result


if __name__ == "__main__":
    judge, count = LocalJudge(), int(sys.argv[3]) if len(sys.argv) > 3 else 200
    print("XQuAD", measure(judge, xquad(sys.argv[1]), count))
    print("NQ", measure(judge, natural_questions(sys.argv[2]), count))
