"""A checkpoint in a real runtime, as `verify --runtime` questions it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Chat:
    """A request for the next answer, in the form that transformers' chat templates take."""

    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Mapping[str, Any]] = ()
    thinking: bool | None = None
    """The template's `enable_thinking`. None leaves it unset."""


@dataclass(frozen=True)
class Answer:
    """What a runtime gives back for a chat."""

    text: str
    stopped: bool
    """Whether the model ended its turn, and was not cut off at the limit."""
    tool_calls: Sequence[Mapping[str, Any]] | None = None
    """Each has a `name` and `arguments`. None for a runtime that parses no calls."""


class RunningModel:
    """Subclass it for a runtime. Each method asks the runtime itself, in the way its users do.

    Leave out what the runtime cannot tell: that is reported as not checked. Raise a
    `BitlatheError` if the runtime fails, and that is reported as a difference.
    """

    logit_tolerance: float = 0.05
    """How far its own arithmetic may move the logits, as a share of their standard deviation."""

    def tokenize(self, text: str) -> list[int]:
        """The tokens that it feeds the model for a plain prompt, with any that it adds."""
        raise NotImplementedError

    def decode(self, tokens: Sequence[int]) -> str:
        """The text that it shows for these tokens, of which none is special."""
        raise NotImplementedError

    def prompt(self, chat: Chat) -> list[int]:
        """The tokens that it feeds the model for a chat, with the opening of the answer."""
        raise NotImplementedError

    def predict(self, text: str) -> Mapping[int, float]:
        """The log-probabilities of the token after a plain prompt: all, or the likeliest few."""
        raise NotImplementedError

    def stops_at(self, token: int) -> bool:
        """Whether generation ends when the model writes this token."""
        raise NotImplementedError

    def answer(self, chat: Chat, max_tokens: int) -> Answer:
        """Its greedy answer."""
        raise NotImplementedError


@dataclass(frozen=True)
class Check:
    """One comparison of a runtime with what its checkpoint should give."""

    name: str
    passed: bool | None
    """None if it could not be made."""
    detail: str
