import pytest

from outfold.config import CorpusSettings
from outfold.corpus import inspect, read_passages, read_questions
from outfold.errors import UserError

# Sources, distinct texts and questions. NQ has 12 passages that differ from another only in spacing, and Bamboogle's
# 2,511 passage ids include 15 repeats of a text.
PUBLIC_COUNTS = {
    "corpora/hotpotqa": (994, 994, 100),
    "corpora/musique": (1764, 1890, 100),
    "corpora/2wiki": (6119, 6119, 149),
    "corpora/xquad/xquad.en.json": (48, 240, 1190),
    "corpora/nq": (2467, 2588, 2655),
    "corpora/bamboogle": (1600, 2496, 0),
    "corpora/kilt": (99, 99, 0),
    "benchmarks": (0, 0, 6 * 500 + 125),
    "formats/searchr1_corpus.jsonl": (8, 10, 0),
    "formats/searchr1_nq_test.parquet": (0, 0, 20),
    "formats/flashrag_nq_test.jsonl": (0, 0, 17),
    "formats/dpr_psgs_w100.tsv": (6, 6, 0),
    "formats/hotpotqa.json": (100, 100, 10),
    "formats/2wikimultihopqa.json": (99, 99, 10),
    "formats/musique_ans.jsonl": (188, 200, 10),
    "formats/popqa.tsv": (0, 0, 1),
    "formats/nq_open.jsonl": (0, 0, 20),
    "formats/triviaqa_wikipedia.json": (0, 0, 4),
    "formats/squad_v1.1.json": (1, 2, 5),
    "formats/mrtydi_ko_corpus.jsonl.gz": (1, 4, 0),
}


@pytest.mark.parametrize("name", PUBLIC_COUNTS)
def test_public_files_read_in_full(public_data, name):
    found = inspect(public_data / name)
    assert (found["sources"], found["texts"], found["questions"]) == PUBLIC_COUNTS[name]
    assert found["skipped"] == []


def test_public_answers_include_aliases(public_data):
    formats = public_data / "formats"
    assert read_questions(formats / "popqa.tsv")[0].answers[:2] == ("politician", "political leader")
    assert read_questions(formats / "triviaqa_wikipedia.json")[0].answers[:2] == ("York", "Park Grove (1895)")
    assert read_questions(public_data / "corpora/musique")[0].answers == ("G. Stanley Hall", "Stanley Hall")


def test_a_public_file_without_a_header_needs_its_columns_numbered(public_data):
    path = public_data / "formats/bamboogle.csv"
    with pytest.raises(UserError, match=r"corpus\.question_column"):
        inspect(path)
    questions = read_questions(path, CorpusSettings(question_column="1", answer_column="5"))
    assert (len(questions), questions[2].answers) == (20, ("1999",))


@pytest.mark.parametrize("name", ["corpora/xquad", "corpora/nq"])
def test_public_questions_name_the_sources_of_their_passages(public_data, name):
    asked = {question.source for question in read_questions(public_data / name)}
    assert asked == {passage.source for passage in read_passages(public_data / name, CorpusSettings())}
