"""Rewards and advantages.

solver:    1 if the answer is the label, standardised among the rollouts of one question (GRPO)
proposer:  format / 2 + difficulty, standardised among proposals with the same hop count (HRPO)
difficulty = (n - k) / (n - 1) when 0 < k < n of the n answers match the label, else 0
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from statistics import fmean, stdev

from outfold.agents.episode import Episode, Propose
from outfold.answers import answer_key, contains, same_answer
from outfold.text import word_count


def matches(answers: Sequence[str], labels: Sequence[str]) -> list[float]:
    return [float(any(same_answer(answer, label) for label in labels)) for answer in answers]


def difficulty(matched: Sequence[float]) -> float:
    k, n = sum(matched), len(matched)
    return (n - k) / (n - 1) if 0 < k < n else 0.0


def is_scorable(question: str, label: str) -> bool:
    """There is a question and a label, and the question does not give the label away."""
    return bool(answer_key(question) and answer_key(label)) and not contains(question, label)


def is_grounded(proposal: Episode) -> bool:
    """The label is yes or no, or occurs in the evidence."""
    texts = (text for passage in proposal.evidence for text in (passage.text, passage.title))
    return answer_key(proposal.answer) in (("yes",), ("no",)) or any(contains(text, proposal.answer) for text in texts)


def format_score(proposal: Episode) -> float:
    assert isinstance(proposal.task, Propose)
    asked, words = proposal.task.hops - 1, word_count(proposal.answer)
    reasoned = fmean(action.reasoned for action in proposal.actions)
    searched = min(1.0, len(proposal.searches) / asked) if asked else 1.0
    label = is_grounded(proposal) * (1.0 if words <= 5 else 0.5 if words <= 10 else 0.0)
    return fmean([1.0, reasoned, searched, label])


def proposer_reward(proposal: Episode, answers: Sequence[str]) -> float:
    if not is_scorable(proposal.question, proposal.answer):
        return 0.0
    return format_score(proposal) / 2 + difficulty(matches(answers, [proposal.answer]))


def standardise(rewards: Sequence[float]) -> list[float]:
    """Equal rewards, or a single one, give exactly 0, so that their episodes skip the update."""
    if len(set(rewards)) < 2:
        return [0.0] * len(rewards)
    mean, spread = fmean(rewards), stdev(rewards)
    return [(reward - mean) / (spread + 1e-6) for reward in rewards]


def standardise_within(rewards: Sequence[float], groups: Sequence[Hashable]) -> list[float]:
    members = defaultdict(list)
    for reward, group in zip(rewards, groups, strict=True):
        members[group].append(reward)
    advantages = {group: iter(standardise(found)) for group, found in members.items()}
    return [next(advantages[group]) for group in groups]
