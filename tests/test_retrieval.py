import json
import shutil
import signal
import subprocess
import sys
from random import Random

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from outfold.config import CorpusSettings
from outfold.corpus import read_passages, read_questions
from outfold.errors import UserError
from outfold.records import Passage
from outfold.retrieval import Index, fingerprint, is_index
from outfold.retrieval import index as index_module
from outfold.retrieval.terms import OTHER_LANGUAGES, passage_words, stemmer, words

PASSAGES = [
    Passage("b:1", "Zebra", "They were running to the Café in Łódź."),
    Passage("a/1", "Budget", "The budget is 12,500 crowns. What a sum!"),
    Passage("b:1", "Zebra", "A second passage, which comes later."),
    Passage("zh", "", "黑豹队的防守只丢了308分，猫也在。"),
    Passage("ja", "", "東京タワーは高いです。"),
    Passage("ko", "", "지미 카터는 조지아주에서 태어났다."),
    Passage("ru", "", "Ёлки растут в северных лесах."),
    Passage("ar", "", "ذَهَبَ الطالب إلى المدرسة عام ١٩٩٠."),
    Passage("long" * 20_000, "", "Lengthy."),
]


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    return Index.build(iter(PASSAGES), tmp_path_factory.mktemp("index"))


@pytest.mark.parametrize(
    ("query", "position"),
    [
        ("runs", 0),
        ("CAFE\u0301", 0),
        ("lodz", 0),
        ("ｃａｆｅ", 0),
        ("12500", 1),
        ("What is a cafe?", 0),
        ('terms:"crowns AND (* -[', 1),
        ("黑豹", 3),
        ("猫", 3),
        ("308", 3),
        ("タワー", 4),
        ("카터가", 5),
        ("елка", 6),
        ("مدرسة", 7),
        ("ذهب", 7),
        ("1990", 7),
    ],
)
def test_a_word_finds_its_own_passage_and_no_other(index, query, position):
    assert [hit.passage for hit in index.search([query], 100)[0]] == [PASSAGES[position]]


def test_titles_are_searched(index):
    assert {hit.passage for hit in index.search(["zebra"], 5)[0]} == {PASSAGES[0], PASSAGES[2]}


def test_junk_finds_nothing(index):
    assert index.search(["", " ?!*", "\x00\ud800", "x" * 100_000, "absent"], 3) == [[]] * 5
    assert index.search(["zebra"], 0) == [[]]


def test_a_moved_index_has_the_same_contents(index, tmp_path):
    copy = Index(shutil.copytree(index.folder, tmp_path / "copy"))
    assert len(copy) == len(PASSAGES)
    assert copy.sources() == sorted({passage.source for passage in PASSAGES})
    for source in [*copy.sources(), "absent"]:
        assert copy.passages(source) == [passage for passage in PASSAGES if passage.source == source]
    assert copy.search(["zebra budget"], 3) == index.search(["zebra budget"], 3)
    assert copy.fingerprint == fingerprint(PASSAGES) != fingerprint(PASSAGES[::-1])


def test_ties_keep_corpus_order_across_segments(tmp_path, monkeypatch):
    monkeypatch.setattr(index_module, "WRITER_BYTES", 15_000_000)
    passages = [Passage("s", "", "same " + " ".join(f"{n}x{i:040}" for i in range(100))) for n in range(900)]
    index = Index.build(passages, tmp_path / "index")
    assert len(json.loads((index.folder / "meta.json").read_text())["segments"]) > 1
    assert [hit.passage for hit in index.search(["same"], 5)[0]] == passages[:5]
    assert index.passages("s") == passages


def test_threads_and_repeated_queries_change_no_result(index, monkeypatch):
    queries = ["zebra", "crowns 308", "", "Zebra?", "absent", "second zebra"] * 20
    alone = [index.search([query], 2)[0] for query in queries]
    monkeypatch.setattr(index_module, "LARGE_PASSAGES", 0)
    assert index.search(queries, 2) == alone


def test_the_short_cut_through_rare_terms_changes_no_result(tmp_path, monkeypatch):
    random, vocabulary = Random(0), [f"w{rank}" for rank in range(600)]

    def text(length):
        return " ".join(random.choices(vocabulary, [1 / rank for rank in range(1, 601)], k=length))

    # Passages that repeat one common word score near the most that it can give.
    texts = [text(random.randint(1, 40)) for _ in range(1500)] + [f"{word} " * 9 for word in vocabulary[:60]]
    index = Index.build([Passage(str(at), "", each) for at, each in enumerate(texts)], tmp_path / "index")
    queries, short_cut, outcomes = [text(4) for _ in range(400)], Index._search_by_rare_terms, []
    expected = index.search(queries, 3)
    monkeypatch.setattr(index_module, "LARGE_PASSAGES", 0)
    monkeypatch.setattr(
        Index, "_search_by_rare_terms", lambda *given: outcomes.append(found := short_cut(*given)) or found
    )
    for found, wanted in zip(index.search(queries, 3), expected, strict=True):
        assert [hit.passage for hit in found] == [hit.passage for hit in wanted]
        assert [hit.score for hit in found] == pytest.approx([hit.score for hit in wanted], abs=2e-4)
    assert 20 < outcomes.count(None) < len(outcomes) - 20


def test_an_index_is_read_in_order_across_blocks(index, monkeypatch):
    monkeypatch.setattr(index_module, "READ_PASSAGES", 4)
    assert list(index) == PASSAGES


def has_the_terms_of_a_query(text):
    indexed = stemmer("english").analyze(passage_words(text, stemmer(*OTHER_LANGUAGES)))
    return indexed == stemmer("english", *OTHER_LANGUAGES).analyze(" ".join(words(text)))


@given(st.text(st.characters(max_codepoint=127)) | st.text("0123,,._ aZ"))
@example(f"Running {'a' * 64} 1,234,567 1,2345 1,234_")
@example("A" * 65)
def test_ascii_passages_get_the_terms_that_the_general_path_gives(text):
    assert has_the_terms_of_a_query(text)


def test_a_failed_build_leaves_nothing(tmp_path):
    def failing():
        yield PASSAGES[0]
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Index.build(failing(), tmp_path / "index")
    with pytest.raises(UserError, match="no text"):
        Index.build([], tmp_path / "index")
    assert list(tmp_path.iterdir()) == []


def build_in_a_process(folder, passages):
    """`passages` is the body of a generator."""
    code = (
        "import os, resource, sys\nfrom outfold.records import Passage\nfrom outfold.retrieval import Index\n"
        f"def passages():\n    {passages}\nIndex.build(passages(), sys.argv[1])"
    )
    return subprocess.run([sys.executable, "-c", code, folder], capture_output=True, text=True)


def test_a_killed_build_leaves_no_index_and_the_next_clears_up(tmp_path):
    killed = build_in_a_process(tmp_path / "index", "yield Passage('a', '', 'b'); os.kill(os.getpid(), 9)")
    assert killed.returncode == -signal.SIGKILL
    assert not (tmp_path / "index").exists()
    Index.build(PASSAGES, tmp_path / "index")
    assert [path.name for path in tmp_path.iterdir()] == ["index"]


def test_running_out_of_space_is_explained(tmp_path):
    limit = "resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))"
    failed = build_in_a_process(tmp_path / "index", f"{limit}; yield Passage('a', '', os.urandom(50_000).hex())")
    assert "UserError: Cannot write an index" in failed.stderr
    assert list(tmp_path.iterdir()) == []


def test_a_folder_in_use_is_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("Mine.")
    with pytest.raises(UserError, match="not an empty folder"):
        Index.build(PASSAGES, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
    assert not is_index(tmp_path)
    with pytest.raises(UserError, match="not an index"):
        Index(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [("outfold-index.json", '{"format": 2}', "Upgrade outfold"), ("meta.json", "{", "cannot be opened")],
)
def test_a_newer_or_damaged_index_is_refused(index, tmp_path, name, content, message):
    folder = shutil.copytree(index.folder, tmp_path / "copy")
    (folder / name).write_text(content)
    with pytest.raises(UserError, match=message):
        Index(folder)


@pytest.mark.parametrize("language", ["zh", "ru", "ar"])
def test_multilingual_recall(public_data, tmp_path, language):
    """A question counts if one of its top three passages was cut from its gold paragraph."""

    def letters(text):
        return "".join(filter(str.isalnum, text))

    path = public_data / f"multilingual/xquad.{language}.json"
    paragraphs = [paragraph for article in json.loads(path.read_bytes())["data"] for paragraph in article["paragraphs"]]
    gold = [letters(paragraph["context"]) for paragraph in paragraphs for _ in paragraph["qas"]]
    index = Index.build(read_passages(path, CorpusSettings()), tmp_path / "index")
    results = index.search([question.text for question in read_questions(path)], 3)
    found = [any(letters(hit.passage.text) in text for hit in hits) for text, hits in zip(gold, results, strict=True)]
    print(f"{language}: {sum(found) / len(found):.1%}")
    assert len(found) == 1190
    assert all(has_the_terms_of_a_query(paragraph["context"]) for paragraph in paragraphs)
    assert sum(found) / len(found) >= 0.93
