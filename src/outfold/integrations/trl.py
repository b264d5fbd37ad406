"""A reward function for a proposer that TRL's GRPOTrainer trains."""

from collections.abc import Callable, Sequence
from typing import Any

from outfold.agents.free import parse_action
from outfold.integrations.crossfit import CrossFit, Proposal, Respond
from outfold.training.rewards import is_scorable

FORMAT_REWARD = 0.5


def proposer_reward(
    crossfit: CrossFit, respond: Respond, *, round: int = 1, truth: Callable[[str], str | None] = lambda _: None
) -> Callable[..., list[float]]:
    """Pays 0.5 plus the cross-fitted difficulty for `<question>Q</question><answer>A</answer>`, and otherwise 0.

    The dataset needs a `source` column. Its `evidence` column, and `truth` of each question, go to the audit log only.
    """

    def crossfit_difficulty(
        completions: Sequence[Any],
        source: Sequence[str],
        trainer_state: Any,
        evidence: Sequence[str] | None = None,
        **_: Any,
    ) -> list[float]:
        proposals = {}
        for place, completion in enumerate(completions):
            action = parse_action(
                completion if isinstance(completion, str) else completion[-1]["content"], proposing=True
            )
            if is_scorable(question := action.question or "", label := action.answer or ""):
                shown = evidence[place] if evidence else None
                proposals[place] = Proposal(source[place], question, label, shown, truth(question))
        found = crossfit.score(list(proposals.values()), respond, round=round, step=trainer_state.global_step)
        earned = dict(zip(proposals, found, strict=True))
        return [FORMAT_REWARD + earned[place] if place in earned else 0.0 for place in range(len(completions))]

    return crossfit_difficulty
