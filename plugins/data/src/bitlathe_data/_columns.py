"""The names that data sets give their columns, each group in order of preference."""

import unicodedata
from collections.abc import Iterable
from typing import Any

from bitlathe.errors import DataError

CHATS = ("messages", "conversations", "conversation")
TEXTS = ("text", "content")
PROMPTS = ("instruction", "prompt", "question", "query", "problem", "input")
CONTEXTS = ("input", "context")
ANSWERS = ("output", "response", "completion", "chosen", "solution", "answer", "answers", "target")
SYSTEMS = ("system", "system_prompt")
TOOLS = ("tools", "functions")
IMAGES = ("images", "image")
AUDIO = "audio"
TRANSCRIPTS = ("text", "sentence", "transcription", "transcript")

# The first of these that a row has decides how it is read.
LEADING = ("input_ids", *CHATS, PROMPTS[0], *TEXTS, *PROMPTS[1:], "chosen", "context")


def normal(name: Any) -> str:
    """A keyword, however it was typed."""
    return unicodedata.normalize("NFKC", str(name)).strip().lower()


def leading(column: str | None) -> tuple[str, ...]:
    """The names to look for, given `--dataset-column`."""
    return (normal(column),) if column else LEADING


def has_leading(names: Iterable[Any], column: str | None) -> bool:
    return not set(map(normal, names)).isdisjoint((*leading(column), "images", AUDIO))


def refuse_twins(names: Iterable[Any], column: str | None = None) -> None:
    """Two columns of one name are ambiguous, if that name is read."""
    read = {*leading(column), *ANSWERS, *SYSTEMS}
    seen = set()
    for name in map(normal, names):
        if name in seen and name in read:
            raise DataError(f"two columns are named {name}; rename one")
        seen.add(name)
