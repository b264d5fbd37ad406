"""Files to passages and questions."""

from outfold.corpus.columns import answers_in
from outfold.corpus.files import Skipped
from outfold.corpus.reading import inspect, read_passages, read_questions
from outfold.corpus.rows import read_rows

__all__ = ["Skipped", "answers_in", "inspect", "read_passages", "read_questions", "read_rows"]
