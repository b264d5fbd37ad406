import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outfold.answers import answer_key, compatible, contains, cover_match, exact_match, f1, same_answer


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("The Hague", "hague."),
        ("−5", "-5"),
        (unicodedata.normalize("NFD", "Zürich"), "Zürich"),
        ("1,000", "1000"),
        ("U.S.", "US"),
        ("A", "a"),
        ("東京", "東京。"),
    ],
)
def test_the_same_answer(first, second):
    assert same_answer(first, second)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("C++", "C"),
        ("3.14", "314"),
        ("-5", "5"),
        ("vitamin A", "vitamin"),
        ("Paris, Rome or Oslo", "Paris"),
        ("", ""),
        ("?", "!"),
        ("A", "the"),
        ("5%", "$5"),
    ],
)
def test_different_answers(first, second):
    assert not same_answer(first, second)


@pytest.mark.parametrize("label", ["A", "?", ""])
def test_a_label_that_normalises_to_nothing_does_not_match_everything(label):
    assert not same_answer("Paris", label)
    assert not contains("Paris is large?", label)
    assert [metric("Paris is large?", [label]) for metric in (exact_match, f1, cover_match)] == [0, 0, 0]


def test_containment_respects_word_boundaries():
    assert not contains("What is he known for?", "no")
    assert not contains("It was 1984.", "1")
    assert contains("It was 1984.", "1984")
    assert contains("他住在東京都", "東京")
    assert compatible("Marshal Anton Belisk", "Belisk")
    assert not compatible("Belisk", "Bel")


def test_reported_metrics_follow_squad():
    assert exact_match("The 3.14!", ["other", "314"]) == 1
    assert f1("big red barn", ["the red house"]) == pytest.approx(0.4)
    assert cover_match("It is known.", ["no"]) == 1
    assert exact_match("the the", ["The The"]) == 1
    assert exact_match("an", ["The The"]) == 0
    assert f1("東京都", ["東京"]) == pytest.approx(0.8)


@given(st.text(max_size=20), st.text(max_size=20))
def test_matching_is_symmetric_and_ignores_normal_form(first, second):
    assert same_answer(first, second) == same_answer(second, first)
    assert same_answer(first, unicodedata.normalize("NFD", first)) == bool(answer_key(first))
    assert exact_match(first, [second]) <= cover_match(first, [second])
    assert exact_match(first, [second]) <= f1(first, [second]) <= 1
