import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from outfold.text import UNSPACED, sentences, word_count


@pytest.mark.parametrize(
    "expected",
    [
        ["Dr. Voss joined the U.S. Navy in 1990.", "She left in 1995."],
        ["J. R. R. Tolkien wrote it.", "Pi is 3.14 or so.", "Is it?", "Yes!"],
        ["He moved to the U.S.", "The move was hard."],
        ["It ended after World War I.", "However, peace was brief."],
        ["Acme Inc. sells nails, screws, etc. to St. Louis.", "See Fig. 3 and No. 7."],
        ["The answer was no.", "Nobody asked again."],
        ['She said, "Go home."', '"Why?" he asked.'],
        ["It opened in 1990.[2]", "2,000 people came."],
        ["他说：“好。”", "我们走吧！", "为什么？"],
        ["А. С. Пушкин родился в 1799 г. в Москве.", "Он был поэтом."],
        ["أين هو؟", "هو في البيت.", "نعم."],
        ["यह घर है।", "वह बड़ा है।"],
        ["그는 왔다.", "그리고 갔다."],
    ],
)
def test_sentences(expected):
    assert sentences(" ".join(expected)) == expected


def test_chinese_needs_no_space_between_sentences():
    assert sentences("圆周率是3.14。对吗?对。") == ["圆周率是3.14。", "对吗?", "对。"]


def test_a_line_break_ends_a_heading_or_item_but_not_a_wrapped_line():
    text = "Leave\nStaff get\nfive weeks.\n1. Ask first\n2. Go"
    assert sentences(text) == ["Leave", "Staff get\nfive weeks.", "1. Ask first", "2. Go"]


@settings(derandomize=True, database=None, deadline=None)
@given(st.text(st.sampled_from('aB1 .?!"\n。字…') | st.characters()))
def test_sentences_lose_only_space(text):
    found = sentences(text)
    assert "".join("".join(found).split()) == "".join(text.split())
    assert all(sentence and sentence == sentence.strip() for sentence in found)


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("", 0),
        ("It's a well-known fact - really.", 5),
        ("谁创立了这家公司？", 4),
        ("NFL球队", 2),
        ("これはペンです", 4),
        ("그는 집에 왔다", 3),
    ],
)
def test_word_count(text, count):
    assert word_count(text) == count


def test_unspaced_works_in_the_standard_library():
    assert re.findall(f"[{UNSPACED}]", "a字かカก한я。") == list("字かカก")
