"""The adapter of each role, and the record of what every version of it trained on."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path

from outfold.agents.rollout import Agent
from outfold.engine.adapter import Adapter
from outfold.engine.engine import apply
from outfold.engine.gradient import Weighted
from outfold.runs import BASE, WARM, Journal, Log, Row
from outfold.seeds import derive_seed

PROPOSER, SOLVER = "proposer", "solver"


def auxiliary(fold: int) -> str:
    """The role that trains on this fold alone."""
    return f"auxiliary-{fold}"


class Roles:
    """A role starts from the warm start, or from the base model if there is none. Versions are named ROLE.STEP."""

    def __init__(self, agent: Agent, journal: Journal) -> None:
        self.agent, self.journal = agent, journal
        self.history = journal.history()
        self._adapters: dict[str, Adapter] = {}

    def version(self, role: str) -> str:
        return self.journal.versions.get(role) or self.journal.versions.get(WARM, BASE)

    def adapter(self, role: str) -> Adapter:
        if role not in self._adapters:
            adapter = self.agent.engine.new_adapter(derive_seed(self.journal.config.seed, "adapter"))
            if self.version(role) != BASE:
                adapter.load(self.journal.version_path(self.version(role)), optimiser=role in self.journal.versions)
            self._adapters[role] = adapter
        return self._adapters[role]

    def update(
        self, role: str, groups: Sequence[Sequence[Weighted]], learning_rate: float, sources: Iterable[str | None]
    ) -> Row:
        """Take one step, which makes a new version. All `sources` count as trained on, even those with no advantage."""
        adapter = self.adapter(role)
        update = apply(adapter, self.agent.gradient(adapter, groups), learning_rate, self.journal.config.gradient_clip)
        return self._record(role, sources) | asdict(update)

    def adopt(self, role: str, checkpoint: Path, sources: Iterable[str | None]) -> Row:
        """Take over saved weights, which had trained on `sources`."""
        self.adapter(role).load(checkpoint)
        return self._record(role, sources)

    def _record(self, role: str, sources: Iterable[str | None]) -> Row:
        adapter, parent = self.adapter(role), self.version(role)
        steps = int(parent.rpartition(".")[2]) if role in self.journal.versions else 0
        version, trained_on = f"{role}.{steps + 1}", sorted({source for source in sources if source is not None})
        self.history.record(version, parent, trained_on)
        self.journal.log(Log.HISTORY, [{"version": version, "parent": parent, "sources": trained_on}])
        self.journal.save_version(role, version, adapter.serialise(optimiser=True))
        return {"version": version}

    def keep(self, role: str, round_number: int, name: str) -> None:
        """Save the role's weights for good, as a checkpoint."""

        def save() -> Row:
            self.journal.save_checkpoint(name, self.adapter(role).serialise(optimiser=False))
            return {"name": name, "version": self.version(role)}

        self.journal.step("checkpoint", round_number, name, save)
