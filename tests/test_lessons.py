from random import Random

import pytest
from support.reference import make_engine

from outfold.agents.rollout import Agent
from outfold.config import AgentSettings, ProposerSettings
from outfold.records import Passage, Question
from outfold.retrieval import Index
from outfold.training.lessons import Lessons

FERRY = Passage("ferry.md", "Ferry", "The Kittiwake was built in 1984 at Oban.")


@pytest.fixture(scope="module")
def lessons(tiny_model, tmp_path_factory):
    index = Index.build([FERRY], tmp_path_factory.mktemp("lessons") / "index")
    return Lessons(Agent(make_engine(tiny_model), index, AgentSettings(decoding="guided"), ProposerSettings()), index)


def taught(lessons, padding):
    """For each trace: the searches that it holds, those that it trains, and its answer."""
    asked = {"When was the Kittiwake built": "1984", "Where was the Kittiwake built": "Oban"}
    questions = [Question(f"{text}{padding}?", (label,)) for text, label in asked.items()]
    for trace in lessons.answering(FERRY, questions, Random(1)):  # a seed that does not skip the search
        whole, trained = (lessons.agent.chat.decode(trace.ids[start:]) for start in (0, trace.picks[0].position))
        yield whole.count("</search>"), trained.count("</search>"), whole.rpartition("<answer>")[2]


def test_one_search_serves_every_question_on_a_passage_and_is_taught_once(lessons):
    assert list(taught(lessons, "")) == [(1, 1, " 1984</answer>"), (1, 0, " Oban</answer>")]


def test_questions_too_long_for_a_query_are_taught_as_readings(lessons):
    assert list(taught(lessons, " or not" * 30)) == [(0, 0, " 1984</answer>"), (0, 0, " Oban</answer>")]
