"""The episode loop, for every role: act, search, read the results, until an answer or the end of a budget."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from outfold.agents import guided, prompts
from outfold.agents.chat import Chat
from outfold.agents.episode import Action, Episode, Propose, Solve, Stop, Task
from outfold.agents.free import FreeTurn
from outfold.agents.guided import GuidedTurn
from outfold.agents.searching import Retriever, search
from outfold.config import AgentSettings, ProposerSettings
from outfold.engine.trace import Trace, record
from outfold.errors import ShortOfMemory, UserError
from outfold.records import Passage
from outfold.seeds import derive_seed

if TYPE_CHECKING:
    from torch import Tensor

    from outfold.engine.adapter import Adapter
    from outfold.engine.engine import Engine
    from outfold.engine.gradient import Weighted

TITLE_TOKENS, QUESTION_TOKENS = 32, 1024
Turn = FreeTurn | GuidedTurn
# Plays the turns of the episodes at some indexes. It may return early, with the indexes of those still under way.
Generate = Callable[[Mapping[int, Turn]], Collection[int] | None]


class Sampler(Protocol):
    def session(self, adapter: Adapter | None, groups: Sequence[Sequence[Trace]], seeds: Sequence[int] | None) -> Any:
        """Something with a `generate` for these traces."""


def longest_episode(chat: Chat, settings: AgentSettings, proposer: ProposerSettings) -> int:
    """A bound on the tokens of an episode of free decoding."""
    instruction = chat.markup(prompts.instruction(Propose(Passage("", "", ""), 1), guided=False))  # the longest
    frame = len(chat.before_user + instruction + chat.before_reply) + TITLE_TOKENS + guided.TAG_TOKENS
    # A reader is shown a response's worth of passages, and then has one turn.
    return frame + settings.response_tokens + max(QUESTION_TOKENS + settings.turn_tokens, proposer.source_tokens)


class Agent:
    """A model, a search tool and the budgets they work under. The adapter decides which role it plays well."""

    def __init__(
        self, engine: Engine, retriever: Retriever, settings: AgentSettings, proposer: ProposerSettings
    ) -> None:
        self.engine, self.retriever, self.settings, self.proposer = engine, retriever, settings, proposer
        self.sampler: Sampler = engine  # only training points it elsewhere, so a stored run never does
        self.guided = settings.decoding == "guided"
        self.chat = Chat(engine.tokenizer, engine.end_tokens, thinking=not self.guided)
        self._groups_at_once = engine.settings.rollout_groups  # halved whenever memory runs out

    def run(
        self,
        adapter: Adapter | None,
        tasks: Sequence[Task],
        *,
        rollouts: int = 1,
        seeds: Sequence[int] | None = None,
        advance: Callable[[int], None] = lambda _: None,
    ) -> list[list[Episode]]:
        """`rollouts` episodes of each task: sampled from that task's seed, or greedy if there are none."""
        groups = [[self._open(task) for _ in range(rollouts)] for task in tasks]
        start = 0
        while batch := groups[start : (end := start + self._groups_at_once)]:
            episodes = [episode for group in batch for episode in group]
            draws = seeds and [derive_seed(seed, at) for seed in seeds[start:end] for at in range(rollouts)]
            traces = [[episode.trace for episode in group] for group in batch]
            try:
                self._play(episodes, self.sampler.session(adapter, traces, draws).generate, self.retriever)
            except ShortOfMemory:
                if len(batch) == 1:
                    raise
                self._groups_at_once = len(batch) // 2
                groups[start:end] = [[self._open(episode.task) for episode in group] for group in batch]
            else:
                start = end
                advance(len(batch))
        return groups

    def gradient(self, adapter: Adapter, groups: Sequence[Sequence[Weighted]]) -> tuple[float, Tensor] | None:
        return self.engine.gradient(adapter, groups)

    def demonstrate(self, task: Task, actions: Sequence[Action], retriever: Retriever) -> Episode | None:
        """The episode in which the agent takes these actions, or None if the grammar forbids one."""
        episode = self._open(task)

        def write(turns: Mapping[int, Turn]) -> None:
            turn = turns[0]
            for token in turn.spell(actions[len(episode.actions)]) or ():
                if turn.choice and not (token in turn.choice.ids or turn.choice.prose):
                    break
                record(episode.trace, turn, token)

        self._play([episode], write, retriever, taught=True)
        return episode if episode.stop is Stop.ANSWERED else None

    def _play(self, episodes: list[Episode], generate: Generate, retriever: Retriever, taught: bool = False) -> None:
        turns = {index: self._turn(episode, taught) for index, episode in enumerate(episodes)}
        while turns:
            under_way = generate(turns) or ()
            ended = {index: turns.pop(index) for index in sorted(turns) if index not in under_way}
            for index, turn in ended.items():
                episodes[index].actions.append(turn.action)
                episodes[index].stop = self._stop(episodes[index], turn)
            searching = {index: episodes[index] for index in ended if episodes[index].stop is None}
            asked = [
                (e.searches[-1], e.task.within if isinstance(e.task, Propose) else None) for e in searching.values()
            ]
            found = search(retriever, list(dict.fromkeys(asked)), self.settings.top_k)
            for (index, episode), request in zip(searching.items(), asked, strict=True):
                self._inform(episode, found[request])
                turns[index] = self._turn(episode, taught)

    def _turn(self, episode: Episode, taught: bool) -> Turn:
        if not self.guided:
            return FreeTurn(self.chat, episode, self.settings.turn_tokens)
        may_search = self._has_turn_left(episode, 1) and self._room_for_results(episode) > guided.LINE_TOKENS + 64
        return GuidedTurn(self.chat, episode, self.settings.turn_tokens, may_search=may_search, taught=taught)

    def _has_turn_left(self, episode: Episode, after: int = 0) -> bool:
        reads_only = isinstance(episode.task, Solve) and episode.task.reading
        return not reads_only and len(episode.actions) + after < self.settings.turns

    def _stop(self, episode: Episode, turn: Turn) -> Stop | None:
        if turn.action.answer is not None:
            return Stop.ANSWERED
        if turn.action.query is None:
            return Stop.OUT_OF_TOKENS if turn.exhausted else Stop.NO_ACTION
        if not self._has_turn_left(episode):
            return Stop.OUT_OF_TURNS
        return Stop.OUT_OF_TOKENS if self._room_for_results(episode) <= 0 else None

    def _open(self, task: Task) -> Episode:
        episode, chat = Episode(task), self.chat
        ids = episode.trace.ids
        ids += chat.before_user + chat.markup(prompts.instruction(task, self.guided))
        given = (task.seed,) if isinstance(task, Propose) else task.reading
        if given:
            limit = self.proposer.source_tokens if isinstance(task, Propose) else self.settings.passage_tokens
            self._show(episode, given, limit, self.settings.response_tokens)
        ids += self._closing(task, after_passages=bool(given))
        episode.token_limit = min(len(ids) + self.settings.response_tokens, self.engine.context_tokens or 2**31)
        if self._room_for_results(episode) < 0:
            raise UserError(
                f"A prompt of {len(ids)} tokens leaves no room to answer, with agent.response_tokens at "
                f"{self.settings.response_tokens} and a model context of {self.engine.context_tokens}."
            )
        return episode

    def _closing(self, task: Task, *, after_passages: bool) -> tuple[int, ...]:
        """The end of a user turn. The question is repeated after passages, which small models need."""
        if isinstance(task, Propose):
            return self.chat.before_reply
        asked = self.chat.text(f" {task.question}")
        if len(asked) > QUESTION_TOKENS:
            raise UserError(
                f"A question may have {QUESTION_TOKENS} tokens; {task.question[:60]!r}... has {len(asked)}."
            )
        return self.chat.markup("\n" * after_passages + "Question:") + asked + self.chat.before_reply

    def _room_for_results(self, episode: Episode) -> int:
        """Tokens left for passages, once the turn's frame and a final answer are set aside."""
        frame = len(self.chat.after_reply) + len(self._closing(episode.task, after_passages=True)) + guided.TAG_TOKENS
        return episode.room - frame - guided.ANSWER_TOKENS - guided.LINE_TOKENS * isinstance(episode.task, Propose)

    def _inform(self, episode: Episode, passages: Sequence[Passage]) -> None:
        room = self._room_for_results(episode)
        episode.trace.ids += self.chat.after_reply
        self._show(episode, passages, self.settings.passage_tokens, room)
        episode.trace.ids += self._closing(episode.task, after_passages=True)

    def _show(self, episode: Episode, passages: Sequence[Passage], limit: int, room: int) -> None:
        chat, ids = self.chat, episode.trace.ids
        ids += chat.markup("<information>\n")
        end = len(ids) + room
        for passage in passages:
            title = chat.quotable(f" {passage.title}", TITLE_TOKENS)
            heading = chat.markup("#") + title.ids + chat.markup(":")
            left = end - len(ids) - len(heading) - len(chat.markup("\n"))
            if left <= 0:
                break
            text = chat.quotable(f" {passage.text}", min(limit, left))
            ids += heading + text.ids + chat.markup("\n")
            if passage not in episode.evidence:
                episode.evidence.append(passage)
                episode.texts.append(text)
                episode.titles.append(title)
        ids += chat.markup("</information>")
