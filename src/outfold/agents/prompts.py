"""What the agents are told. Guided decoding enforces the protocol, so its prompts need not explain it."""

from outfold.agents.episode import Propose, Task

_SOLVE = """\
Answer the question from a collection of documents that you can search.
Open every turn with your reasoning between <think> and </think>. Then do one of two things:
- Search, by writing a query between <search> and </search>. The results come back between <information> and \
</information>.
- Give the final answer, a few words with no explanation, between <answer> and </answer>.
"""
_READ = """\
Answer the question from the passages below. Reason between <think> and </think>, then give the final answer, a few \
words with no explanation, between <answer> and </answer>.
"""
_PROPOSE = """\
Write one hard question for someone who can search a collection of documents but has not seen the passage below.
The question must stand alone, have exactly one short answer that the documents state, and not give that answer away.
A question of one hop rests on the passage alone. For each further hop, search for something that the latest passage \
names, by writing a query between <search> and </search>; the results come back between <information> and \
</information>. The question then follows the whole chain without naming its inner links.
Open every turn with your reasoning between <think> and </think>. End by writing the question between <question> and \
</question>, then its answer between <answer> and </answer>.
"""
_GUIDED_SOLVE = "Search, then answer with a short quote from the results.\n"
_GUIDED_PROPOSE = "Pick a short answer from the text, then write a question for it.\n"


def instruction(task: Task, guided: bool) -> str:
    if isinstance(task, Propose):
        if guided:
            return f"{_GUIDED_PROPOSE}Hops: {task.hops}\n"
        return f"{_PROPOSE}Hops: {task.hops}. Searches to make: {task.hops - 1}.\n"
    if guided:
        return _GUIDED_SOLVE
    return _READ if task.reading else _SOLVE
