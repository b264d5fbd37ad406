"""Write 600 of NQ's questions to DIR/nq-tune.jsonl, and 500 others to DIR/nq-report.jsonl.

Usage: python benchmarks/split_nq.py nq-open-oracle.jsonl.gz DIR
"""

import sys
from pathlib import Path

from outfold.analysis.suites import sample
from outfold.corpus import read_questions
from outfold.runs.journal import write_rows

if __name__ == "__main__":
    questions, folder = read_questions(Path(sys.argv[1])), Path(sys.argv[2])
    folder.mkdir(parents=True, exist_ok=True)
    tune = sample(questions, 600, seed=0)
    report = [question for question in sample(questions, 1100, seed=0) if question not in tune]
    for name, part in (("tune", tune), ("report", report)):
        write_rows(folder / f"nq-{name}.jsonl", ({"question": q.text, "answers": q.answers} for q in part))
