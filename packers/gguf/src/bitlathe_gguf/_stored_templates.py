"""The chat templates that go into the file, and what they make of a short chat."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

# What is said in `render`'s chats.
QUESTION, ANSWER = "Spindle", "Chisel"
_WORDS = {"user": QUESTION, "assistant": ANSWER}


def find_templates(tokenizer: Any) -> dict[str, str]:
    """By name."""
    found = tokenizer.chat_template or {}
    templates = found if isinstance(found, dict) else {"default": found}
    return {name: _with_token_variables(text, tokenizer) for name, text in templates.items()}


def _with_token_variables(template: str, tokenizer: Any) -> str:
    """transformers gives a template every special token, such as `pad_token`.

    llama.cpp gives it only `bos_token` and `eos_token`, and makes up one that the model lacks.
    """
    variables = {"bos_token": "", "eos_token": ""} | tokenizer.special_tokens_map
    lines = []
    for name, token in variables.items():
        is_given = name in ("bos_token", "eos_token") and token
        if not is_given and re.search(rf"\b{re.escape(name)}\b", template):
            lines.append(f"{{% set {name} = {json.dumps(token, ensure_ascii=False)} %}}\n")
    return "".join(lines) + template


def render(tokenizer: Any, template: str | None, roles: Sequence[str]) -> str:
    """A chat with these turns, as a prompt if the user's is last. Empty if there is none."""
    if not template:
        return ""
    as_text = [{"role": role, "content": _WORDS[role]} for role in roles]
    # A processor's template may take a message only as a list of parts.
    as_parts = [{**m, "content": [{"type": "text", "text": m["content"]}]} for m in as_text]
    for messages in (as_text, as_parts):
        with suppress(Exception):  # a template is a program, which may raise anything
            text = tokenizer.apply_chat_template(
                messages,
                chat_template=template,
                tokenize=False,
                add_generation_prompt=roles[-1] == "user",
            )
            if ANSWER in text:
                return text
    return ""
