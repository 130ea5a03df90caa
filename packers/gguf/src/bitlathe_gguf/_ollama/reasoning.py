"""Learn whether a model thinks before it answers, and between which tags."""

import re
from dataclasses import dataclass

from bitlathe_gguf._ollama import checks, probes
from bitlathe_gguf._ollama.jinja import ChatTemplate
from bitlathe_gguf._ollama.patterns import TAG
from bitlathe_gguf._ollama.scopes import MESSAGES, splitting_reasoning
from bitlathe_gguf._ollama.tree import Level

Tags = tuple[str, str]

_USUAL_TAGS = ("<think>", "</think>")
_CLOSING_TAG = re.compile(r"(?i)[<\[]/[\w:]*(think|thought|reason)\w*[>\]]")


@dataclass(frozen=True)
class Reasoning:
    tags: Tags | None
    """None for a model that does not think."""
    has_switch: bool
    """Whether the template heeds `enable_thinking`."""
    is_opened: bool
    """Whether the prompt ends with the opening tag."""
    messages: Level


def learn_reasoning(template: ChatTemplate) -> Reasoning:
    prompts = [template.prompt(probes.chat("u", thinking=on)) or "" for on in (None, True, False)]
    has_switch = len(set(prompts)) > 1
    shown = _tags_around_reasoning(template)
    opening, closing = tags = shown or _tags_in_source(template.source) or _USUAL_TAGS
    messages = MESSAGES
    inline = template.prompt(checks.with_answer(f"{opening}Hmm.{closing}\n\nCherry."))
    for answer, trims in (("\n\nCherry.", False), ("Cherry.", True)):
        if inline and inline == template.prompt(checks.with_answer(answer, reasoning="Hmm.")):
            messages = splitting_reasoning(opening, closing, trims)
            break
    is_opened = prompts[1].rstrip().endswith(opening)
    thinks = has_switch or shown or is_opened or messages is not MESSAGES
    return Reasoning(tags if thinks else None, has_switch, is_opened, messages)


def _tags_around_reasoning(template: ChatTemplate) -> Tags | None:
    chat = probes.chat("ur")
    reasoning = re.escape(chat.messages[-1]["reasoning_content"].strip())
    around = rf"({TAG.pattern})\s*{reasoning}\s*({TAG.pattern})"
    found = re.search(around, template.transcript(chat) or "")
    return (found[1], found[2]) if found else None


def _tags_in_source(source: str) -> Tags | None:
    found = _CLOSING_TAG.search(source)
    return (found[0].replace("/", ""), found[0]) if found else None
