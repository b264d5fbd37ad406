import re
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file
from support.faults import stop_after
from support.reference import make_engine, random_adapter, sample
from support.tiny import HANDBOOK, contents

from outfold.answers import contains
from outfold.runs import Run
from outfold.training import drills
from outfold.training.drills import Thesaurus
from outfold.training.gaps import gap_questions
from outfold.training.seeding import Seeding

SENTENCE = "The ferry was launched in 1984 by Ailsa Rennie, and cost £4 million at the old yard in Port of Oban."
DRILLED = {"drill.updates": 4, "drill.batch": 2, "drill.reviews": 1, "proposer.updates": 0}


def unchanged(word, _random):
    return word


def test_each_kind_of_gap_gets_a_question_word_that_fits():
    made = [pair for seed in range(30) for pair in gap_questions(SENTENCE, unchanged, Random(seed))]
    openings = {label: {question.split()[0] for question, found in made if found == label} for _, label in made}
    assert openings == {
        "ferry": {"What"},
        "1984": {"When", "In"},
        "Ailsa Rennie": {"Who", "What"},
        "£4 million": {"How"},
        "old yard": {"What"},
        "Port": {"What"},
        "Port of Oban": {"Where"},
        "Oban": {"What"},
    }


@given(
    st.lists(st.sampled_from([*SENTENCE.split(), ",", "(", "黑豹队", "<answer>"]) | st.text(max_size=4)), st.integers()
)
def test_a_label_is_quoted_from_its_sentence_and_never_given_away(words, seed):
    sentence = " ".join(words)
    for question, label in gap_questions(sentence, unchanged, Random(seed)):
        assert label in " ".join(sentence.split())
        assert not contains(question, label)


def test_a_huge_word_is_left_out_of_questions():
    sentence = SENTENCE.replace("cost", "x/" * 2000)
    lengths = [len(question) for seed in range(9) for question, _ in gap_questions(sentence, unchanged, Random(seed))]
    assert 0 < max(lengths) < len(SENTENCE) + 20


def test_the_thesaurus_is_the_base_model_s_whatever_was_last_sampled(tiny_model):
    engine = make_engine(tiny_model, tuning="full")
    before = Thesaurus(engine)
    sample(engine, random_adapter(engine, size=1))
    assert Thesaurus(engine).vectors.equal(before.vectors)
    word = before.words[0]
    assert len({before.swap(word, Random(seed)) for seed in range(50)} - {word}) == drills.NEIGHBOURS
    assert before.swap("Oban", Random(0)) == "Oban"


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages")
    for page in sorted(HANDBOOK.iterdir())[:8]:
        (folder / page.name).write_text(" ".join(re.split(r"(?<=\.) ", page.read_text().split("\n\n")[1])[:2]))
    return folder


@pytest.fixture(scope="module")
def drilled(train_tiny, corpus, tmp_path_factory):
    """A run that drills every passage, and the sentences that it made questions from."""
    out, used = tmp_path_factory.mktemp("drilled"), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(drills, "gap_questions", lambda text, *more: used.append(text) or gap_questions(text, *more))
        train_tiny(out, corpus, settings=DRILLED)
    return Run(out), used


def test_drills_train_the_solver_alone_and_record_its_sources(drilled):
    run, _ = drilled
    steps = run.results("drill") + run.results("review")
    assert [(step["applied"], step["version"].partition(".")[0]) for step in steps] == [(True, "solver")] * 5
    history, last = run.history(), run.results("drill")[1]["version"]
    assert sum(history.has_trained_on(last, source) for source in run.folds) == 4
    assert not any(history.has_trained_on(run.results("warm")[-1]["version"], source) for source in run.folds)


def test_drills_go_through_the_corpus_once_and_leave_the_probe_alone(drilled):
    run, used = drilled
    (held_out,) = (task.seed.text for task in Seeding(run.index, run.config, run.folds).probe)
    assert len(set(used)) == len(used)
    assert not any(text in held_out for text in used)
    for passage in map(run.index.__getitem__, range(len(run.index))):
        assert all(word in " ".join([held_out, *used]) for word in passage.text.split())


def test_stopping_in_a_drill_or_around_it_changes_nothing(drilled, train_tiny, corpus, tmp_path, monkeypatch):
    stops, has_averages = ["1/drill/0", "1/drill/3", "1/review/0"], []
    stop_after(monkeypatch, stops.__contains__)
    for _ in stops:
        with pytest.raises(KeyboardInterrupt):
            train_tiny(tmp_path, corpus, settings=DRILLED)
        run = Run(tmp_path)
        has_averages.append("adam.mean" in load_file(run.version_path(run.last_step["versions"]["solver"])))
    assert has_averages == [True, False, False]  # each kind of loss begins with a fresh optimiser
    train_tiny(tmp_path, corpus, settings=DRILLED)
    assert contents(tmp_path) == contents(drilled[0].folder)


def test_a_dry_run_counts_the_drills(train_tiny, corpus, tmp_path, monkeypatch):
    monkeypatch.setattr("outfold.training.forecast._timed", lambda work: (1, work()))
    few, many = (
        train_tiny(tmp_path, corpus, settings=DRILLED | {"drill.updates": updates}, dry_run=True)["seconds"]
        for updates in (0, 10**6)
    )
    assert round((many - few) / 10**6) == 1
