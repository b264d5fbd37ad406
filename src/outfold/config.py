"""Typed settings."""

from pydantic import BaseModel, ConfigDict, Field


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class CorpusSettings(Section):
    """How files become passages. The `*_column` settings name the columns of a layout that is not recognised."""

    passage_words: int = Field(50, ge=5, le=2000)
    text_column: str | None = None
    title_column: str | None = None
    id_column: str | None = None
    question_column: str | None = None
    answer_column: str | None = None
