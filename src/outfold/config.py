"""Typed settings: defaults, then a preset, then a TOML file, then overrides."""

import difflib
import re
import tomllib
from collections.abc import Iterator, Mapping
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from outfold.errors import UserError

PRESETS = ("smoke", "quick", "standard", "paper")
# The presets' rates are for LoRA, and would wreck a model that is trained whole.
FULL_TUNING_RATES = {"warm.learning_rate": 5e-5, "proposer.learning_rate": 1e-6, "solver.learning_rate": 1e-6}
# No user, password or query, which would be saved with the run.
ServerUrl = Annotated[str, Field(pattern=r"^https?://[^@?#\s/]+(/[^?#\s]*)?$")]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)


class CorpusSettings(Section):
    """How files become passages. The `*_column` settings name the columns of a layout that is not recognised."""

    passage_words: int = Field(default=50, ge=5, le=2000)
    text_column: str | None = None
    title_column: str | None = None
    id_column: str | None = None
    question_column: str | None = None
    answer_column: str | None = None
    group_column: str | None = None
    group_pattern: str | None = None

    @model_validator(mode="after")
    def _pattern_compiles(self) -> CorpusSettings:
        try:
            re.compile(self.group_pattern or "")
        except (re.error, OverflowError) as error:
            raise ValueError(
                f"corpus.group_pattern is '{self.group_pattern}', which is not a regular expression ({error})"
            ) from error
        return self

    def group_key(self, source: str) -> str | None:
        """What `group_pattern` finds in a source id: its first group, or else its whole match."""
        match = re.search(self.group_pattern, source) if self.group_pattern else None
        return match[min(match.re.groups, 1)] if match else None


class FoldSettings(Section):
    count: int = Field(default=2, ge=2, le=16)


class EngineSettings(Section):
    device: Literal["auto", "cpu", "cuda"] = "auto"
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    tuning: Literal["lora", "full"] = "lora"
    lora_rank: PositiveInt = 16
    micro_batch_tokens: PositiveInt = 1024
    reuse_gib: NonNegativeFloat = 0
    rollout_groups: PositiveInt = 64
    vllm_urls: tuple[ServerUrl, ...] = ()


class AgentSettings(Section):
    decoding: Literal["auto", "free", "guided"] = "auto"
    turns: int = Field(default=3, ge=2)
    top_k: PositiveInt = 2
    passage_tokens: PositiveInt = 256
    turn_tokens: PositiveInt = 512
    response_tokens: int = Field(default=2560, ge=32)
    retriever: Literal["bm25", "dense", "hybrid"] = "bm25"
    dense_model: str = "intfloat/e5-small-v2"
    search_url: ServerUrl | None = None


class WarmSettings(Section):
    updates: NonNegativeInt = 115
    batch: PositiveInt = 4
    learning_rate: PositiveFloat = 1e-3
    reuse: str | None = None


class ProposerSettings(Section):
    updates: NonNegativeInt = 3
    batch: PositiveInt = 12
    learning_rate: PositiveFloat = 2e-5
    hop_weights: tuple[NonNegativeFloat, NonNegativeFloat, NonNegativeFloat, NonNegativeFloat] = (9, 1, 0, 0)
    source_sentences: PositiveInt = 1
    source_tokens: PositiveInt = 256
    readings: NonNegativeInt = 12

    @model_validator(mode="after")
    def _some_hop_count(self) -> ProposerSettings:
        if not any(self.hop_weights):
            raise ValueError("hop_weights needs a weight above 0")
        return self


class AdmissionSettings(Section):
    questions: PositiveInt = 128
    batch: PositiveInt = 128
    candidates: PositiveInt = 1
    attempts: PositiveInt = 8
    strict: bool = True
    readings: NonNegativeInt = 4
    confirmations: PositiveInt = 2


class SolverSettings(Section):
    updates: PositiveInt = 8
    batch: PositiveInt = 16
    rollouts: int = Field(default=5, ge=2)
    learning_rate: PositiveFloat = 1e-4
    auxiliary_budget: PositiveFloat = 0.08


class Config(Section):
    model: str | None = None
    method: Literal["default", "crossfit", "coupled", "supervised"] = "default"
    msv: bool = False
    seed: NonNegativeInt = 0
    rounds: PositiveInt = 3
    gradient_clip: PositiveFloat = 1.0
    probe_questions: NonNegativeInt = 64
    score_questions: PositiveInt = 120
    tensorboard: bool = False
    corpus: CorpusSettings = CorpusSettings()
    folds: FoldSettings = FoldSettings()
    engine: EngineSettings = EngineSettings()
    agent: AgentSettings = AgentSettings()
    warm: WarmSettings = WarmSettings()
    proposer: ProposerSettings = ProposerSettings()
    admission: AdmissionSettings = AdmissionSettings()
    solver: SolverSettings = SolverSettings()

    @property
    def cross_fitted(self) -> bool:
        return self.method in ("default", "crossfit")

    @model_validator(mode="after")
    def _consistent(self) -> Config:
        if self.admission.confirmations > self.admission.readings > 0:
            raise ValueError("admission.confirmations is more than admission.readings, so nothing could be admitted")
        if self.method == "supervised":
            if self.msv:
                raise ValueError("msv checks a proposer's labels, and the supervised method has no proposer")
        elif any(self.proposer.hop_weights[self.agent.turns :]):
            raise ValueError(f"proposer.hop_weights asks for more hops than agent.turns ({self.agent.turns}) allows")
        return self


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Nested settings as dotted keys."""
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def parse_override(assignment: str) -> tuple[str, Any]:
    """KEY=VALUE. A value in brackets is a TOML list; any other stays text until its setting's type reads it."""
    key, equals, value = (part.strip() for part in assignment.partition("="))
    if not equals:
        raise UserError(f"--set takes KEY=VALUE, such as solver.updates=10; got {assignment!r}.")
    if not value.startswith("["):
        return key, value
    try:
        return key, tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"The value of {key} is not a list such as [4, 3, 2, 1]: {value}") from error


def load_config(
    preset: str = "standard", file: Path | None = None, overrides: Mapping[str, Any] | None = None
) -> Config:
    if preset not in PRESETS:
        raise UserError(f"Unknown preset {preset!r}. Choose one of: {', '.join(PRESETS)}.")
    layers = [tomllib.loads((files("outfold") / "presets" / f"{preset}.toml").read_text("utf-8"))]
    if file is not None:
        try:
            layers.append(tomllib.loads(file.read_text("utf-8-sig")))
        except (OSError, ValueError) as error:
            raise UserError(f"Cannot read the settings in {file}: {error}") from error
    config = override(Config(), *layers, overrides or {})
    if config.engine.tuning == "full":
        return override(Config(), layers[0], FULL_TUNING_RATES, *layers[1:], overrides or {})
    return config


def override[Tree: Section](config: Tree, *layers: Mapping[str, Any]) -> Tree:
    """`config` with each layer of nested or dotted keys applied in turn."""
    tree = config.model_dump()
    known = dict(flatten(tree))
    for key, value in (item for layer in layers for item in flatten(layer)):
        if key not in known:
            close = [name for name in known if name.endswith(f".{key}")] or difflib.get_close_matches(key, known, 1)
            raise UserError(f"Unknown setting {key!r}." + (f" Did you mean {' or '.join(close)}?" if close else ""))
        section, _, name = key.rpartition(".")
        (tree[section] if section else tree)[name] = value
    try:
        return config.model_validate(tree)
    except ValidationError as error:
        problem = error.errors()[0]
        message = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "value_error":
            raise UserError(f"Bad settings: {message}.") from error
        where = ".".join(map(str, problem["loc"]))
        raise UserError(f"Bad value {problem['input']!r} for {where}: {message}.") from error
