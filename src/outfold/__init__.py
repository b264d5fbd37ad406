"""Train a search agent from unlabelled documents. Every command has a function of the same name here."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from outfold.errors import Outage, UserError
from outfold.progress import Progress

if TYPE_CHECKING:
    from outfold.analysis.scoring import score
    from outfold.analysis.verification import verify
    from outfold.api.auditing import audit
    from outfold.api.documents import folds, index, inspect, search
    from outfold.api.evaluating import evaluate
    from outfold.api.exporting import export
    from outfold.api.replaying import replay
    from outfold.api.reporting import report
    from outfold.api.serving import serve
    from outfold.api.solver import Solver, ask
    from outfold.api.training import train
    from outfold.laboratory.study import lab

__all__ = [
    "Outage",
    "Progress",
    "Solver",
    "UserError",
    "ask",
    "audit",
    "evaluate",
    "export",
    "folds",
    "index",
    "inspect",
    "lab",
    "replay",
    "report",
    "score",
    "search",
    "serve",
    "train",
    "verify",
]

# Imported on first use, so that the light commands start without torch.
_HOMES = {
    "analysis.scoring": ("score",),
    "analysis.verification": ("verify",),
    "api.auditing": ("audit",),
    "api.documents": ("folds", "index", "inspect", "search"),
    "api.evaluating": ("evaluate",),
    "api.exporting": ("export",),
    "api.replaying": ("replay",),
    "api.reporting": ("report",),
    "api.serving": ("serve",),
    "api.solver": ("Solver", "ask"),
    "api.training": ("train",),
    "laboratory.study": ("lab",),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"outfold.{home}"), name)
    raise AttributeError(f"module 'outfold' has no attribute {name!r}")
