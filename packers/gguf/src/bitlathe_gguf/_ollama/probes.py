"""Chats in which every text is a marker, so that it can be found in the prompt."""

import itertools
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from bitlathe.contracts import Chat

Json = dict[str, Any]

MARK = "Zq"
NOW = datetime(2026, 11, 23, 17, 48, 59)

# A letter for each message. u: the user. s: the system. t, n: a tool, with and without its name.
# The assistant's are these:
_ANSWERS = {
    "a": {"content"},
    "r": {"content", "reasoning"},
    "c": {"calls"},
    "d": {"calls", "content"},
    "e": {"calls", "reasoning"},
    "f": {"calls", "content", "reasoning"},
}
_PLAIN = ("u", "uau", "uauau", "uru", "uruau", "ururu", "ua", "ur", "uaua", "urur")
# Among these, any role comes first, as it can once Ollama has cut a long chat.
_UNUSUAL = (
    "uasu",
    "ursuauau",
    "uauasu",
    "usau",
    "uaus",
    "uatau",
    "uatt",
    "au",
    "ru",
    "auau",
    "tau",
)
_CALLING = (
    *(f"u{answer}t" for answer in "cdef"),
    *(f"u{answer}tau" for answer in "cdef"),
    *("uctt", "udtttau", "uctct", "udtdt", "uetft", "uftetru", "udtu", "udta", "udtr", "udn"),
    *("uauct", "uaudt", "uruft", "udtaudt", "udu", "ucu", "dtau"),
)


def marker(kind: str, number: int) -> str:
    return f"{MARK}{kind}{number}z"


def padded(text: str) -> str:
    """What is left of the padding shows how a template trims, and the quote how it escapes."""
    return f'\n\n\n\n\t \t{text}"{MARK}\t \t\n\n\n\n'


def chats(takes_tools: bool, switches_thinking: bool) -> Iterator[Chat]:
    """The commonest first, since the first wins where a Go template cannot tell two apart."""
    shapes = (*_PLAIN, *(_CALLING if takes_tools else ()), *_UNUSUAL)
    settings = itertools.product(
        (False, True) if takes_tools else (False,),
        (None, True, False) if switches_thinking else (None,),
    )
    for shape, (tools, thinking) in itertools.product(shapes, settings):
        for system in (None, padded(marker("system", 0)), ""):
            if system != "" or shape in _PLAIN:
                yield chat(shape, system, tools, thinking)


def chat(
    shape: str, system: str | None = None, tools: bool = False, thinking: bool | None = None
) -> Chat:
    messages = [] if system is None else [{"role": "system", "content": system}]
    messages += [_message(letter, number) for number, letter in enumerate(shape)]
    return Chat(messages, [tool(0)] if tools else (), thinking)


def _message(letter: str, number: int) -> Json:
    content = padded(marker("text", number))
    if letter not in _ANSWERS:
        role = {"u": "user", "s": "system"}.get(letter, "tool")
        names = {"name": marker("from", number), "tool_call_id": _call_id(number)}
        return {"role": role, "content": content, **(names if letter == "t" else {})}
    parts = _ANSWERS[letter]
    message: Json = {"role": "assistant", "content": content if "content" in parts else ""}
    if "reasoning" in parts:
        message["reasoning_content"] = padded(marker("thought", number))
    if "calls" in parts:
        message["tool_calls"] = [call(number)]
    return message


def _call_id(number: int) -> str:
    return f"{MARK}id{number:05}"  # some templates insist on nine letters or digits


def parameter(number: int, *extras: str) -> Json:
    """`extras` are the keys that it has beside its type."""
    schema = {
        "type": marker("type", number),
        "items": {"type": marker("item", number)},
        "enum": [marker("choice", number), marker("other", number)],
        "description": padded(marker("meaning", number)),
    }
    return {marker("parameter", number): {key: schema[key] for key in ("type", *extras)}}


def tool(number: int, properties: Json | None = None, requires: bool = True) -> Json:
    if properties is None:
        properties = parameter(number, "description")
    required = {"required": list(properties)} if properties and requires else {}
    function = {
        "name": marker("tool", number),
        "description": padded(marker("purpose", number)),
        "parameters": {"type": "object", "properties": properties, **required},
    }
    return {"type": "function", "function": function}


def argument(number: int, value: Any) -> Json:
    return {marker("key", number): value}


def call(number: int, arguments: Json | None = None, has_id: bool = True) -> Json:
    if arguments is None:
        first, second = 2 * number, 2 * number + 1
        arguments = argument(first, marker("value", first))
        arguments |= argument(second, marker("value", second))
    function = {"name": marker("called", number), "arguments": arguments}
    return {
        **({"id": _call_id(number)} if has_id else {}),
        "type": "function",
        "function": function,
    }


def offering(*tools: Json) -> Chat:
    return Chat(chat("u").messages, tools)


def calling(*calls: Json) -> Chat:
    """It ends with the calls."""
    question, answer = chat("uc").messages
    return Chat([question, {**answer, "tool_calls": list(calls)}], [tool(0)])
