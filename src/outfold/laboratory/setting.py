"""The settings of a lab run: the paper's rules, at sizes that take seconds."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from outfold.config import Config, flatten, load_config, override

MODEL = Path(__file__).parent / "model"
# Where `outfold train` with no options departs from the paper's rules, other than in size.
RULES = ("admission.strict", "admission.readings", "proposer.readings", "solver.auxiliary_budget")
ARMS: dict[str, dict[str, Any]] = {
    "supervised": {"method": "supervised"},
    "coupled": {"method": "coupled"},
    "msv": {"method": "coupled", "msv": True},
    "crossfit": {"method": "crossfit"},
    "msv+crossfit": {"method": "crossfit", "msv": True},
    "default": {"method": "default", **{key: value for key, value in flatten(Config().model_dump()) if key in RULES}},
}
SIZES = {
    "model": str(MODEL),
    "probe_questions": 0,  # it would set whole sources aside, and the truth is known anyway
    "engine.device": "cpu",
    "engine.dtype": "float32",
    "engine.lora_rank": 16,
    "engine.micro_batch_tokens": 1024,
    "engine.rollout_groups": 128,
    "agent.decoding": "free",
    "agent.turns": 3,
    "agent.top_k": 2,
    "agent.turn_tokens": 16,
    "proposer.updates": 4,
    "proposer.batch": 48,
    "proposer.learning_rate": 3e-4,
    "proposer.hop_weights": [4, 3, 0, 0],
    "admission.questions": 192,
    "admission.candidates": 1,
    "solver.updates": 12,
    "solver.batch": 24,
    "solver.learning_rate": 2e-3,
}


def lab_config(*changes: Mapping[str, Any]) -> Config:
    return override(load_config("paper"), SIZES, *changes)
