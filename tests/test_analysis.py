import json
from random import Random

import pytest
from scipy import stats

import outfold
from outfold import UserError
from outfold.analysis.scoring import Prediction, compare, summarise
from outfold.analysis.statistics import estimate
from outfold.analysis.suites import SUITE, paper_suite
from outfold.records import Question


def test_unclustered_intervals_are_student_s():
    values = [Random(seed).random() for seed in range(30)]
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert estimate(values, [None] * 30).interval() == pytest.approx(list(expected))


def test_a_share_s_interval_is_near_wilson_s_and_never_a_point():
    expected = stats.binomtest(30, 200).proportion_ci(method="wilson")
    assert estimate([1.0] * 30 + [0.0] * 170, [None] * 200).share_interval() == pytest.approx(list(expected), abs=0.002)
    assert estimate([0.0] * 20, [None] * 20).share_interval() == pytest.approx([0, 0.18], abs=0.01)


def test_clustered_intervals_cover_the_truth():
    random, covered = Random(0), 0
    for _ in range(400):
        rates = [random.betavariate(1, 1) for _ in range(20)]
        values = [float(random.random() < rate) for rate in rates for _ in range(20)]
        low, high = estimate(values, [str(place // 20) for place in range(400)]).share_interval()
        covered += low <= 0.5 <= high
    assert 0.92 <= covered / 400 <= 0.98


def predictions(hits):
    return [Prediction(Question("q", ("right",)), "right" if hit else "quite wrong", 1) for hit in hits]


def test_files_count_equally_in_the_mean():
    result = summarise(predictions([1] * 10), predictions([0] * 90))
    assert (result["count"], result["em"], result["answer_words"], result["searches"]) == (100, 0.5, 1.5, 1)


def test_comparisons_are_paired():
    before, after = [1] * 50 + [0] * 50, [1] * 56 + [0] * 44
    gain = compare([predictions(before)], [predictions(after)])["em"]
    assert gain["difference"] == pytest.approx(0.06)
    assert gain["interval"] == pytest.approx(list(stats.ttest_rel(after, before).confidence_interval()))
    low, high = compare([predictions(before)], [predictions(before)])["em"]["interval"]
    assert low < 0 < high


def test_score_reads_rows_as_people_write_them(tmp_path):
    rows = [
        {"prediction": "The Hague", "answers": ["Hague"]},
        {"prediction": 1984, "answers": "1984"},
        {"prediction": "It is in Oslo", "answers": ["Oslo"]},
        {"prediction": None, "answers": ["x"]},
    ]
    (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, rows)))
    result = outfold.score(tmp_path / "p.jsonl")
    assert [result[key] for key in ("count", "em", "f1", "cover_em")] == pytest.approx([4, 0.5, 0.6, 0.75])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"answers": ["x"]}, "no 'prediction'"),
        ({"prediction": "x", "answers": []}, "empty"),
        ({"prediction": ["x", "y"], "answers": ["x"]}, "one answer"),
    ],
)
def test_score_names_a_bad_row(tmp_path, row, message):
    (tmp_path / "p.jsonl").write_text('{"prediction": "a", "answers": ["a"]}\n' + json.dumps(row))
    with pytest.raises(UserError, match=f"row 2: .*{message}"):
        outfold.score(tmp_path / "p.jsonl")


def test_the_paper_s_suite_is_seeded(public_data):
    suite = paper_suite(public_data / "benchmarks", seed=0)
    assert {name: len(questions) for name, questions in suite.items()} == SUITE
    assert sum(SUITE.values()) == 1325
    assert paper_suite(public_data / "benchmarks", seed=0) == suite != paper_suite(public_data / "benchmarks", seed=1)
