"""The tokens that end generation. transformers takes any number, and GGUF has three keys."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bitlathe_gguf._settings import read_settings
from bitlathe_gguf._stored_templates import ANSWER, QUESTION, render
from bitlathe_gguf._token_types import SPACE_MARK, TAG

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
    ids: list[int]
    by_role: dict[str, int]
    """The ids to declare as eos, eot and eom."""
    notes: list[str]
    """Names the end tokens at which llama.cpp will not stop."""


def list_end_tokens(folder: Path, tokenizer: Any, template: str | None) -> list[Any]:
    """The tokenizer's, the template's and the configs', of which any may be no token."""
    listed = [tokenizer.eos_token_id, _end_of_turn(tokenizer, template)]
    config = read_settings(folder / "config.json")
    generation_config = read_settings(folder / "generation_config.json")
    for settings in (generation_config, config, config.get("text_config") or {}):
        entries = settings.get("eos_token_id")
        listed += entries if isinstance(entries, list) else [entries]
    return [entry for entry in listed if entry is not None]


def _end_of_turn(tokenizer: Any, template: str | None) -> int | None:
    """The token with which the template closes an answer, which a fine-tune often leaves out."""
    added = tokenizer.added_tokens_decoder
    # In a template that closes no turn, the model ends its own by opening the user's.
    for roles in (["user", "assistant"], ["user", "assistant", "user"]):
        after_answer = render(tokenizer, template, roles).partition(ANSWER)[2]
        closing = tokenizer(after_answer.partition(QUESTION)[0], add_special_tokens=False).input_ids
        marks = [
            n for n in closing if n in added and (added[n].special or _is_mark(added[n].content))
        ]
        if marks:
            # A tag such as </answer> belongs to the answer, if another token comes after it.
            return min(
                marks, key=lambda n: (bool(TAG.search(added[n].content)), not added[n].special)
            )
    return None


def _is_mark(text: str) -> bool:
    """Such as [[over]], and unlike an added word or run of white space."""
    return bool(re.search(r"\w", text) and re.search(rf"[^\w\s{SPACE_MARK}]", text))


def assign_roles(listed: Sequence[Any], texts: Mapping[int, str]) -> EndTokens:
    """`texts` has every token that the model can produce."""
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
    return EndTokens(ids, by_role, notes)


def _is_token(entry: Any, texts: Mapping[int, str]) -> bool:
    return isinstance(entry, int) and entry in texts
