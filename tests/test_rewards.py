import pytest

from outfold.agents.episode import Action, Episode, Propose, Stop
from outfold.records import Passage, Question
from outfold.training import rewards
from outfold.training.admission import Verdict, confirmed, diversity, screen, settle_labels, tally, verify_labels
from outfold.training.batches import batch_of

SEED = Passage("s", "Ferry", "The Kittiwake was built in 1984 by one two three four five six. 渡轮建于上海。")


def proposal(question, label, hops=1, searches=0, reasoned=True):
    actions = [Action(query="q", reasoned=True)] * searches + [Action(None, label, question, reasoned)]
    return Episode(Propose(SEED, hops), actions=actions, evidence=[SEED], stop=Stop.ANSWERED)


def test_difficulty():
    assert [rewards.difficulty([1] * k + [0] * (5 - k)) for k in range(6)] == [0, 1, 0.75, 0.5, 0.25, 0]


@pytest.mark.parametrize(
    ("episode", "expected"),
    [
        (proposal("When?", "1984"), 1),
        (proposal("When?", "1"), 0.75),
        (proposal("Is it?", "Yes"), 1),
        (proposal("Who?", "one two three four five six"), 0.875),
        (proposal("When?", "1984", reasoned=False), 0.75),
        (proposal("When?", "1984", hops=3, searches=1), 0.875),
        (proposal("When?", "1984", hops=2, searches=3), 1),
    ],
)
def test_format(episode, expected):
    assert rewards.format_score(episode) == expected


def test_proposer_reward():
    answers = ["1984", "1984.", "1984 or 1985", "", "x"]
    assert rewards.proposer_reward(proposal("When was it built?", "1984"), answers) == 0.5 + 0.75
    assert rewards.proposer_reward(proposal("Is it known?", "no"), ["no"] * 5) == 0.5
    for question, label in [("Was it 1984?", "1984"), ("", "1984"), ("When?", ""), ("When?", "?")]:
        assert rewards.proposer_reward(proposal(question, label), answers) == 0


def test_advantages():
    assert rewards.standardise([0.1] * 5) == [0] * 5
    assert rewards.standardise([1, 0, 0, 0, 0]) == pytest.approx([1.789, *[-0.447] * 4], abs=1e-3)
    by_hops = rewards.standardise_within([1.0, 9.0, 3.0, 0.5, 0.5], [1, 2, 1, 3, 3])
    assert by_hops == pytest.approx([-0.707, 0, 0.707, 0, 0], abs=1e-3)


def test_admission_gives_a_reason_for_each_refusal():
    cases = [
        ("When was the ferry built?", "1984", Verdict.ADMITTED),
        ("when was the ferry BUILT", "1984", Verdict.DUPLICATE),
        ("What is the ferry called?", "Kittiwake", Verdict.DUPLICATE),
        ("渡轮是在哪里建造的？", "上海", Verdict.ADMITTED),
        ("哪里" * 100, "上海", Verdict.BAD_LENGTH),
        ("When?", "1984", Verdict.BAD_LENGTH),
        ("Was it built in 1984?", "1984", Verdict.LABEL_IN_QUESTION),
        ("How many were built?", "1", Verdict.LABEL_NOT_IN_EVIDENCE),
        ("Who built the ferry?", "", Verdict.MALFORMED),
    ]
    proposals, known = [proposal(*case[:2]) for case in cases], [Question("What is the ferry called?", ("x",))]
    assert [candidate.verdict for candidate in screen(proposals, known, strict=True)] == [case[2] for case in cases]
    assert tally(screen(proposals, known, strict=False)) == {"admitted": 6, "duplicate": 2, "malformed": 1}


def test_diversity_shows_a_template():
    template = diversity([Question(f"What is the name of {thing}?", ("x",), "s") for thing in "abcd"])
    assert template == {"distinct_openings": 0.25, "distinct_trigrams": 7 / 16, "sources": 1}


@pytest.mark.parametrize(
    ("reading", "searching", "verdict", "label"),
    [
        (["the Kittiwake ferry", "Kittiwake ferry", "x"], ["Kittiwake"] * 3, Verdict.ADMITTED, "the Kittiwake ferry"),
        (["a1", "b1", "c1"], ["a1"] * 3, Verdict.MSV_NO_MAJORITY, "1984"),
        (["a1"] * 3, ["", "", "a1"], Verdict.MSV_NO_MAJORITY, "1984"),
        (["Kittiwake"] * 3, ["Kit"] * 3, Verdict.MSV_DISAGREEMENT, "1984"),
    ],
)
def test_msv(reading, searching, verdict, label):
    candidates = screen([proposal("Who built it?", ""), proposal("Which ferry is it?", "1984")], [], strict=True)
    malformed, checked = verify_labels(
        candidates, lambda tasks, _: [reading if t.reading else searching for t in tasks]
    )
    assert malformed.verdict is Verdict.MALFORMED
    assert (checked.verdict, checked.question.answers) == (verdict, (label,))


@pytest.mark.parametrize(
    ("label", "readings", "settled"),
    [
        ("one two", ["one two three", "One two three.", "one two", "one two"], "one two three"),
        ("one two", ["one two three", "one two", "six", "six"], "one two"),
        ("one two three", ["two"] * 4, "one two three"),
        ("one two", ["one two", "six", "", ""], None),
        ("one two", ["one two three four five six"] * 4, None),
        ("The Kittiwake was", ["was"] * 4, None),
    ],
)
def test_readings_confirm_a_label_and_complete_half_of_one(label, readings, settled):
    candidates = screen([proposal("Who built it?", ""), proposal("Who was the builder?", label)], [], strict=True)
    malformed, checked = settle_labels(candidates, lambda tasks, _: [readings] * len(tasks), 4, 2)
    assert malformed.verdict is Verdict.MALFORMED
    assert checked.verdict is (Verdict.ADMITTED if settled else Verdict.UNCONFIRMED)
    assert checked.question.answers == (settled or label,)


def test_readings_confirm_a_label_in_two_orders_and_stop_once_that_is_settled():
    text = " ".join(f"Fact {word} holds." for word in ("one", "two", "three", "four", "five", "six"))
    questions = [Question(name, ("1984",), evidence=(Passage("s", "", text),)) for name in ("all", "once", "never")]
    calls = []

    def answer(tasks, samples):
        calls.append(tasks)
        right = {"all": samples, "once": samples * (len(calls) == 1), "never": 0}
        return [["1984."] * right[task.question] + ["in 1984"] * (samples - right[task.question]) for task in tasks]

    assert confirmed(questions, answer, 4, 4) == [True, False, False]
    assert [[task.question for task in tasks] for tasks in calls] == [["all", "once", "never"], ["all", "once"]]
    first, second = (tasks[0].reading[0].text for tasks in calls)
    assert first != second
    assert sorted(first.split()) == sorted(second.split()) == sorted(text.split())
    calls.clear()
    assert confirmed(questions, answer, 4, 2) == [True, True, False]
    assert [task.question for task in calls[1]] == ["never"]


def test_batches_use_every_question_equally():
    drawn = [item for step in range(7) for item in batch_of(list(range(7)), 4, step, seed=0)]
    assert sorted(drawn) == sorted(list(range(7)) * 4)
