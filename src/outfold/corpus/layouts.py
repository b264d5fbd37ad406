"""Where each known layout keeps its text, titles, questions and answers.

A layout names columns; `tables.py` does the reading. Names are alternatives in order of preference, dots go into
nested objects, and numbers count the items of a list from 1. The first layout that fits a row is used.
"""

from dataclasses import dataclass
from enum import Enum, auto

Names = tuple[str, ...]

TEXT: Names = (
    *("text", "text.paragraph", "content", "page_content", "body", "passage", "paragraph_text", "paragraph"),
    *("document", "article", "chunk", "context"),
)
TITLE: Names = ("title", "wikipedia_title", "document_title", "doc_title", "metadata.title")
DOCUMENT_ID: Names = ("document_id", "doc_id", "documentid", "docid", "wikipedia_id", "article_id", "source_id")
ROW_ID: Names = ("id", "_id", "chunk_id", "passage_id")
ORIGIN: Names = ("source", "metadata.source", "url", "file", "filename", "file_name", "path", "document", "article")
QUESTION: Names = ("question", "questions", "query", "question_text", "input")
ANSWER: Names = (
    *("golden_answers", "answers", "answers.text", "answer", "answer.value", "answer.text", "possible_answers"),
    *("gold_answers", "gold_answer", "reward_model.ground_truth.target", "reward_model.ground_truth", "ground_truth"),
    *("output.answer", "short_answers", "answer(s)"),
)
ALIASES: Names = ("answer_aliases", "answer.aliases", "aliases")
GOLD_SOURCE: Names = (*DOCUMENT_ID, "nq_annotated_gold.title", *TITLE, "source")

# A row with one of these is the header of a spreadsheet. The last three are for prediction files and audit logs.
MAIN_COLUMNS = frozenset((*TEXT, "contents", *QUESTION, *ANSWER, "prediction", "label", "responses"))
KNOWN_COLUMNS = MAIN_COLUMNS | {*TITLE, *DOCUMENT_ID, *ROW_ID, *ORIGIN, *ALIASES}


class Ids(Enum):
    """What a layout's row ids stand for."""

    CHUNKS = auto()  # so the title is the source
    QUESTIONS = auto()  # so they say nothing of the text
    UNKNOWN = auto()  # documents or chunks: the file is examined


@dataclass(frozen=True)
class TextLayout:
    name: str
    text: Names
    title: Names = TITLE
    document_id: Names = DOCUMENT_ID
    row_id: Names = ROW_ID
    group: Names = ()
    ids: Ids = Ids.CHUNKS
    within: Names = ()  # lists that hold the texts; their items see the columns of the row too
    needs: Names = ()
    joint: str = "\n\n"  # between the items of a text that is a list
    title_is_first_line: bool = False
    underscored_titles: bool = False


@dataclass(frozen=True)
class QuestionLayout:
    name: str
    question: Names = QUESTION
    answer: Names = ANSWER
    aliases: Names = ALIASES
    source: Names = GOLD_SOURCE
    within: Names = ()
    after: str = ""  # the question is what follows this


PLAIN_TEXT = TextLayout("one text a row (BEIR, DPR, KILT, Mr. TyDi)", TEXT, ids=Ids.UNKNOWN)
TEXT_LAYOUTS = (
    TextLayout("SQuAD", ("context",), within=("paragraphs",), ids=Ids.QUESTIONS, underscored_titles=True),
    TextLayout("MuSiQue", ("paragraph_text", "text"), within=("paragraphs",), ids=Ids.QUESTIONS),
    TextLayout("DPR", ("text",), within=("ctxs", "positive_ctxs", "negative_ctxs", "hard_negative_ctxs")),
    TextLayout("retrieved", ("2",), row_id=("1",), within=("context",), needs=("query",), title_is_first_line=True),
    TextLayout("HotpotQA", ("2", "sentences"), ("1", "title"), within=("context",), ids=Ids.QUESTIONS, joint=" "),
    TextLayout("SQuAD rows", ("context",), needs=("answers.text",), ids=Ids.QUESTIONS, underscored_titles=True),
    TextLayout("Search-R1, FlashRAG", ("contents",), title_is_first_line=True),
    PLAIN_TEXT,
    TextLayout("titled sentences", ("sentences",), joint=" "),
    TextLayout("titled paragraphs", ("paragraphs",), ids=Ids.UNKNOWN),
)

PLAIN_QUESTION = QuestionLayout("one question a row")
QUESTION_LAYOUTS = (
    QuestionLayout("SQuAD", within=("paragraphs.qas",)),
    PLAIN_QUESTION,
    QuestionLayout("verl", ("extra_info.question", "prompt.content", "prompt"), after="Question:"),
)
