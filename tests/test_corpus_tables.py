import gzip
import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from outfold.config import CorpusSettings
from outfold.corpus import answers_in, json_rows, read_passages, read_questions, read_rows
from outfold.errors import UserError
from outfold.records import Passage, Question


def write(path, content):
    text = content if isinstance(content, str) else "".join(json.dumps(row) + "\n" for row in content)
    path.write_bytes(gzip.compress(text.encode()) if path.suffix == ".gz" else text.encode())
    return path


def read(path, skipped=None, **options):
    return list(read_passages(path, CorpusSettings(**options), skipped))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("q.csv", 'question,answer\n"Who, then?",007\nWhich?,1.10\n'),
        ("q.csv", '\ufeff Question ;ANSWER;\r\n\r\nWho, then?;007;\r\n;;\r\nWhich?;1.10;\r\n'),
        ("q.csv", 'Quiz, autumn term\n\nAnswer,Question\n007, "Who, then?"\nAnswer,Question\n1.10,Which?'),
        ("q.csv", "sep=;\rquestion;answer\rWho,\u00a0then?;007\rWhich?;1.10"),
        ("q.tsv.gz", "question\tgolden answers\nWho, then?\t['007']\nWhich?\t[\"1.10\"]\n"),
        ("q.jsonl", '\ufeff{"Question": "Who, then?", "answer": "007"}\r\n\r\n{"question": "Which?", "answer": 1.10}'),
        ("q.json", '{"question": "Who, then?", "answers": ["007"]}\n{"question": "Which?", "answers": [1.10]}'),
        ("q.jsonl", '[\n {"query": "Who, then?",\n "answer": "007"},\n {"query": "Which?", "answer": "1.10"}\n]'),
        ("q.json", '{"questions": [{"text": "x", "question": "Who, then?", "answer": "007"}, '
                   '{"input": "Which?", "output": [{"answer": "1.10"}, {"provenance": []}]}]}'),
    ],
)  # fmt: skip
def test_questions_read_the_same_however_they_were_saved(tmp_path, name, content):
    expected = [Question("Who, then?", ("007",)), Question("Which?", ("1.10",))]
    assert read_questions(write(tmp_path / name, content)) == expected


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (0, ("0",)),
        (1999.0, ("1999",)),
        (False, ("no",)),
        (float("nan"), ()),
        (["a", 5, "a", " ", None], ("a", "5")),
        ("['New York' \"O'Hare\"]", ("New York", "O'Hare")),
        ("[0, 1]", ("[0, 1]",)),
        ("Paris, France", ("Paris, France",)),
    ],
)
def test_answers_in(value, expected):
    assert answers_in(value) == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("q.csv", "question,answer\nA?,a\nB, or C?,b\n", "line 3: 3 cells under 2 headers"),
        ("q.csv", 'question,answer\n"A\nB?",a\n"C?,c\nD?,d\n', "line 4: a quoted cell does not end"),
        ("q.csv", "question,answer\nA?,\n", "line 2: the question 'A\\?' has no answer"),
        ("q.csv", "question,answer,Answer\nA?,a,b\n", "line 1: 2 columns are named 'answer'"),
        ("q.csv", "Who?,Mira\nWhat?,Text\nWhere?,Here\n", "line 1: .*corpus.question_column"),
        ("q.jsonl", '{"question": "A?", "answer": "a"}\n\n{"question": "B?"\n{}', "line 3: not valid JSON"),
        ("q.jsonl", '{"question": "A?", "answer": "a"}\n7\n', "line 2: a row must be a JSON object"),
        ("q.json", '[{"question": "A?", "answer": "a"}', "closing bracket"),
        ("q.json", '{"a":' * 150 + "1" + "}" * 150, "nested more than 100"),
        ("q.json", "[" * 100_000, "nested more than 100"),
        ("q.jsonl", '{"question": "B?"}\n{"question": "A?", "answer": "a"}', "line 1: other rows hold questions"),
        ("q.jsonl", "", "has no rows"),
    ],
    ids=lambda value: value[:20],
)
def test_a_faulty_table_is_refused_with_its_place_and_cause(tmp_path, name, content, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read_questions(write(tmp_path / name, content))


@pytest.mark.parametrize(
    ("rows", "sources"),
    [
        ([{"_id": "a:1", "title": "A"}, {"_id": "a/1", "title": "B"}], ["a:1", "a/1"]),
        ([{"_id": "doc0", "title": "A"}, {"_id": "doc7", "title": "B"}, {"_id": "doc9", "title": "A"}], list("ABA")),
        ([{"id": 1, "title": "A"}, {"id": 2, "title": "B"}], ["A", "B"]),
        ([{"id": "007", "title": "A"}, {"id": "7", "title": "B"}], ["007", "7"]),
        ([{"id": "hr", "title": "FAQ"}, {"id": "it", "title": "FAQ"}], ["hr", "it"]),
        ([{"id": "d1", "title": "Intro"}, {"id": "d1", "title": "End"}], ["d1", "d1"]),
        ([{"id": 1, "doc_id": "x", "title": "A"}, {"id": 2, "doc_id": "y", "title": "A"}], ["x", "y"]),
        ([{"docid": "5#0"}, {"docid": "5#1"}], ["5", "5"]),
        ([{"id": n, "metadata": {"source": name}} for n, name in enumerate("aab")], list("aab")),
        ([{"id": 1, "source": "wiki"}, {"id": 2, "source": "wiki"}], ["1", "2"]),
        ([{"id": n, "document": name} for n, name in enumerate("aab")], list("aab")),
        ([{"title": "A"}, {}], ["A", "c.jsonl"]),
    ],
)
def test_a_source_is_a_document_not_a_chunk(tmp_path, rows, sources):
    path = write(tmp_path / "c.jsonl", [row | {"text": f"Text {n}."} for n, row in enumerate(rows)])
    assert [passage.source for passage in read(path)] == sources


def test_tables_that_use_the_same_row_ids_keep_their_documents_apart(tmp_path):
    for name in "ab":
        write(tmp_path / f"{name}.jsonl", [{"id": 1, "text": "Same."}])
    assert [passage.source for passage in read(tmp_path)] == ["1", "b.jsonl#1"]


@pytest.mark.parametrize(
    ("contents", "expected"),
    [
        ('"Ao Oni"\nOne.\nTwo.', Passage("Ao Oni", "Ao Oni", "One.\nTwo.")),
        ("Ao Oni\nOne.", Passage("Ao Oni", "Ao Oni", "One.")),
        ("No title here.", Passage("9", "", "No title here.")),
        ("This first line is a sentence.\nTwo.", Passage("9", "", "This first line is a sentence.\nTwo.")),
    ],
)
def test_all_of_contents_is_kept(tmp_path, contents, expected):
    assert read(write(tmp_path / "c.jsonl", [{"id": "9", "contents": contents}])) == [expected]


def test_a_passage_is_kept_once_for_each_source(tmp_path):
    path = write(tmp_path / "c.jsonl", [{"title": title, "text": "Same."} for title in "AAB"])
    assert [passage.source for passage in read(path)] == ["A", "B"]


def test_questions_and_answers_never_become_passages(tmp_path):
    qas = [{"question": "Secret?", "answers": [{"text": "secret"}]}, {"question": "No?", "is_impossible": True}]
    write(tmp_path / "a.json", [{"data": [{"title": "A_b", "paragraphs": [{"context": "Open.", "qas": qas}]}]}])
    write(tmp_path / "b.jsonl", [{"text": "Secret?", "answers": ["secret"]}])
    write(tmp_path / "c.csv", "question,answer\nSecret?,secret")
    write(tmp_path / "queries.jsonl", [{"_id": "q1", "text": "Secret?"}])
    assert read(tmp_path, []) == [Passage("A_b", "A b", "Open.")]
    skipped = []
    assert read_questions(tmp_path / "a.json", None, skipped) == [Question("Secret?", ("secret",), "A_b")]
    assert "no answer" in skipped[0].reason


def test_options_name_or_number_the_columns(tmp_path):
    named = write(tmp_path / "a.csv", "Ref;Head Line;Blurb\nr1;Tea;Hot, brown.\n")
    with pytest.raises(UserError, match=r"Blurb.*corpus\.text_column"):
        read(named)
    with pytest.raises(UserError, match="title_column is 'typo'"):
        read(named, text_column="blurb", title_column="typo")
    expected = [Passage("r1", "Tea", "Hot, brown.")]
    assert read(named, text_column="blurb", title_column="Head Line", id_column="REF") == expected
    bare = write(tmp_path / "b.csv", "r1;Tea;Hot, brown.\n")
    assert read(bare, text_column="3", title_column="2", id_column="1") == expected
    nested = write(tmp_path / "c.jsonl", [{"page": {"Words": "One."}}, {"page": {"Words": "Two."}}])
    assert [passage.source for passage in read(nested, text_column="page.words", id_column="#")] == [
        "c.jsonl#1",
        "c.jsonl#2",
    ]


def test_rows_without_text_are_counted(tmp_path):
    skipped = []
    assert len(read(write(tmp_path / "c.csv", "id,text\na,One.\nb,\nc, \n"), skipped)) == 1
    assert skipped[0].reason.startswith("2 entries with no text, from line 3")


def test_a_table_that_breaks_midway_stops_the_reading_of_its_folder(tmp_path):
    write(tmp_path / "c.jsonl", '{"text": "One."}\n{"text": \n')
    with pytest.raises(UserError, match="line 2"):
        read(tmp_path, [])


def test_tsv_without_quoting_and_long_cells(tmp_path):
    long = "x" * 200_000
    path = write(tmp_path / "c.tsv", f'id\ttext\na\t"Open quote\nb\t"Hi," he said\nc\t{long}\n')
    assert [(line, row["text"]) for line, row in read_rows(path)] == [
        (2, '"Open quote'),
        (3, '"Hi," he said'),
        (4, long),
    ]


@pytest.mark.parametrize("block", [1, 7, 64])
def test_json_streams_across_blocks(tmp_path, monkeypatch, block):
    monkeypatch.setattr(json_rows, "_BLOCK_CHARACTERS", block)
    rows = [{"text": "é😀\n" * n, "flags": [True, None, -n]} for n in range(20)]
    assert list(read_rows(write(tmp_path / "a.json", json.dumps(rows, indent=1)))) == list(enumerate(rows, 1))
    assert list(read_rows(write(tmp_path / "a.jsonl", rows))) == list(enumerate(rows, 1))


def test_a_row_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(json_rows, "MAX_ROW_CHARACTERS", 100)
    with pytest.raises(UserError, match=r"line 2: .*100 characters at most"):
        list(read_rows(write(tmp_path / "a.jsonl", [{"text": "x"}, {"text": "x" * 200}])))


def test_verl_parquet_with_only_a_prompt(tmp_path):
    row = {
        "prompt": [{"role": "user", "content": "Search, then answer. Question: Who?\n"}],
        "reward_model": {"ground_truth": {"target": ["Mira", "Voss"]}},
    }
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "q.parquet")
    assert read_questions(tmp_path / "q.parquet") == [Question("Who?", ("Mira", "Voss"))]


def test_a_hugging_face_dataset(tmp_path, monkeypatch):
    for name, value in {
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    }.items():
        monkeypatch.setenv(name, value)
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / "set").mkdir()
    for split in ("train", "test"):
        row = {"id": "q", "title": f"On_{split}", "context": "Tea.", "question": "What?", "answers": {"text": ["Tea"]}}
        write(tmp_path / f"set/{split}.jsonl", [row])
    assert [passage.source for passage in read(Path(f"hf:{tmp_path}/set"))] == ["On_test", "On_train"]
    assert read_questions(Path(f"hf:{tmp_path}/set::test")) == [Question("What?", ("Tea",), "On_test")]
    with pytest.raises(UserError, match="several splits"):
        read_questions(Path(f"hf:{tmp_path}/set"))
    datasets.Dataset.from_list([row]).save_to_disk(tmp_path / "saved")
    assert read(Path(f"hf:{tmp_path}/saved")) == [Passage("On_test", "On test", "Tea.")]
