"""Calibration and evaluation data, before it is tokenized."""

import os
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class DataSource:
    """What the user gave as `--dataset`, and the flags that go with it."""

    source: Any = None
    """A path, a Hub id or rows given in Python. None stands for the built-in corpus."""
    config: str | None = None
    split: str | None = None
    column: str | None = None
    held_out: bool = False
    """For evaluation: the corpus's other part, and a data set's test split by default."""

    @property
    def is_named(self) -> bool:
        return isinstance(self.source, str | os.PathLike)

    def __str__(self) -> str:
        if self.source is None:
            return "the built-in corpus" + (" (held-out part)" if self.held_out else "")
        return str(self.source) if self.is_named else "the given rows"


@dataclass(frozen=True, kw_only=True)
class Row:
    """One example: plain text, a chat or token ids."""

    text: str = ""
    continues: bool = False
    """Whether the next row goes on with this text, so that no end token comes between."""
    messages: list[dict[str, Any]] = field(default_factory=list)
    """As chat templates take them: a role, content, and perhaps tool calls."""
    tools: list[dict[str, Any]] = field(default_factory=list)
    images: list[Any] = field(default_factory=list)
    """Paths, bytes or PIL images, for the messages."""
    token_ids: list[int] = field(default_factory=list)
    audio: Any = None
    """A path, bytes, or a dict of `array` and `sampling_rate`. `text` is what it says."""


@dataclass(frozen=True)
class Prediction:
    """A model's output, as the choices that a checkpoint is scored by."""

    logits: Tensor
    """[cases, choices]."""
    labels: Tensor | None = None
    """[cases]: the right choices, if they are known."""
    embeddings: Tensor | None = None
    """[cases, width], from a model whose output they are."""
    values: Tensor | None = None
    """[cases, ...]: what the `measure` of the model's `Task` gets, with those of all passes."""


@dataclass(frozen=True)
class Measure:
    """A figure by which one kind of model is judged, beside the KL divergence."""

    name: str
    value: float
    limits: tuple[float, ...]
    """Where "practically the same", "close", "noticeably worse" and "much worse" end. They fall
    if more is better. Without the fourth, this figure alone never means ruin."""

    @property
    def grade(self) -> int:
        """How many of the limits it is beyond. NaN is beyond all."""
        if self.limits[0] > self.limits[-1]:
            return sum(not self.value > limit for limit in self.limits)
        return sum(not self.value < limit for limit in self.limits)
