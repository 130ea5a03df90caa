"""The tokens that end generation. transformers takes any number, and GGUF has three keys."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bitlathe.errors import ModelError

# llama.cpp stops at these whatever the file declares, so they need no key.
KNOWN_BY_TEXT = (
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|end|>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<EOT>",
    "</s>",
)


@dataclass(frozen=True)
class EndTokens:
    by_role: dict[str, int]
    """The ids to declare as eos, eot and eom."""
    notes: list[str]
    """Names the end tokens at which llama.cpp will not stop."""


def assign_roles(folder: Path, eos: int | None, texts: Mapping[int, str]) -> EndTokens:
    """`eos` is the tokenizer's own, and `texts` has every token that the model can produce."""
    listed = [] if eos is None else [eos]
    for name in ("generation_config.json", "config.json"):
        listed += _listed_in(folder / name)
    invalid = [entry for entry in listed if not _is_token(entry, texts)]
    ids = list(dict.fromkeys(entry for entry in listed if _is_token(entry, texts)))
    # The first is always declared: chat templates print it as `eos_token`.
    waiting = ids[:1] + [number for number in ids[1:] if texts[number] not in KNOWN_BY_TEXT]
    by_role = dict(zip(("eos", "eot", "eom"), waiting, strict=False))

    notes = []
    if left_out := waiting[len(by_role) :]:
        names = ", ".join(f"{number} ({texts[number]!r})" for number in left_out)
        notes.append(f"GGUF declares three end tokens at most, which leaves out: {names}.")
    if invalid:
        names = ", ".join(dict.fromkeys(map(repr, invalid)))
        notes.append(f"These values of eos_token_id are no token, and are left out: {names}.")
    return EndTokens(by_role, notes)


def _is_token(entry: Any, texts: Mapping[int, str]) -> bool:
    return isinstance(entry, int) and entry in texts


def _listed_in(path: Path) -> list[Any]:
    if not path.exists():
        return []
    try:
        listed = json.loads(path.read_bytes()).get("eos_token_id")
    except (OSError, ValueError, AttributeError) as error:
        raise ModelError(f"{path} is not a readable JSON object ({error}): restore it.") from error
    entries = listed if isinstance(listed, list) else [listed]
    return [entry for entry in entries if entry is not None]
