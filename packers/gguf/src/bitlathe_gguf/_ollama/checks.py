"""Chats that test a derived template. They share no text and few shapes with the probes."""

from dataclasses import replace
from datetime import datetime
from typing import Any

from bitlathe.contracts import Chat

Json = dict[str, Any]

ANOTHER_DAY = datetime(2031, 3, 4, 5, 6, 7)


def _user(content: str) -> Json:
    return {"role": "user", "content": content}


def _answer(content: str, *calls: Json, reasoning: str = "") -> Json:
    message: Json = {"role": "assistant", "content": content}
    if calls:
        message["tool_calls"] = list(calls)
    if reasoning:
        message["reasoning_content"] = reasoning
    return message


def _tool(name: str, description: str, required: list[str], **properties: Json) -> Json:
    parameters = {"type": "object", "properties": properties}
    if required:
        parameters["required"] = required
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def _call(call_id: str, name: str, **arguments: Any) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _result(call: Json, content: str) -> Json:
    names = {"name": call["function"]["name"], "tool_call_id": call["id"]}
    return {"role": "tool", "content": content, **names}


_SYSTEM = {"role": "system", "content": "You sell timber.\nQuote prices in euros. "}
_QUESTION = _user("Which wood suits a bowl?")
_WHY = _user("Why?")
_SMALL_TALK = [
    _user(" Good morning!\n"),
    _answer("Morning. "),
    _user('Is "Föhre" <pine> & such?'),
    _answer("\nYes:\n\n- pine\n"),
    _user("And larch?"),
    _answer("No."),
]
_STOCK = _tool(
    "stock", "Count the planks.", ["wood"], wood={"type": "string", "description": "Its name."}
)
_ORDER = _tool(
    "order",
    'Order "sawn" planks, ≤ 4 m & <dry>.',
    ["wood", "count"],
    wood={"type": "string", "enum": ["ash", "Föhre"], "description": "Its name."},
    count={"type": "integer", "description": "How many."},
    lengths={"type": "array", "items": {"type": "number"}, "description": "In metres."},
    planed={"type": "boolean"},
)
_HOURS = _tool("hours", "Tell the opening hours.", [])
_ASKED = _call("a1b2c3d4e", "stock", wood="ash")
_ORDERED = _call("f5g6h7i8j", "order", wood="Föhre", count=3, lengths=[1.5, 2], planed=True)
_TIMED = _call("k9l0m1n2o", "hours")
_ONE_CALL = [_answer("", _ASKED), _result(_ASKED, "12")]
_SPOKEN_CALL = [_answer("I will order.", _ORDERED), _result(_ORDERED, '{"done": true}')]
_THREE_CALLS = [
    _answer("", _ASKED, _ORDERED, _TIMED),
    *(_result(call, "Fine.") for call in (_ASKED, _ORDERED, _TIMED)),
]
_REASONED_CALL = [_answer("", _ASKED, reasoning="Count first."), _result(_ASKED, "12")]
_REASONED = _answer("Cherry.", reasoning="Fruit wood turns well.\n")


def _with_and_without_system(*chats: Chat) -> list[Chat]:
    return [*chats, *(replace(chat, messages=[_SYSTEM, *chat.messages]) for chat in chats)]


PLAIN = [Chat([_QUESTION]), Chat([*_SMALL_TALK, _QUESTION])]
OTHERS = {
    "a system prompt": [replace(chat, messages=[_SYSTEM, *chat.messages]) for chat in PLAIN],
    "a system message later in a chat": _with_and_without_system(
        Chat([*_SMALL_TALK, {"role": "system", "content": "We close soon."}, *_SMALL_TALK, _WHY])
    ),
    "an answer that it is to continue": _with_and_without_system(
        Chat([*_SMALL_TALK, _QUESTION, _answer("I would take")])
    ),
    "a long chat": [Chat([*_SMALL_TALK * 12, _QUESTION])],
    "an empty message": [Chat([_user(""), _answer(""), *_SMALL_TALK, _QUESTION])],
    "earlier reasoning": [
        Chat([_QUESTION, _REASONED, *_SMALL_TALK, _WHY, _REASONED, _user("So?")])
    ],
}
SWITCHED = _with_and_without_system(
    *(replace(chat, thinking=thinking) for chat in PLAIN for thinking in (True, False))
)
SIMPLE_TOOLS = [Chat([_QUESTION], [_STOCK]), Chat([_QUESTION, *_ONE_CALL], [_STOCK])]
_ALL_TOOLS = [_STOCK, _ORDER, _HOURS]
WITH_TOOLS = {
    "tools": _with_and_without_system(
        Chat([_QUESTION], _ALL_TOOLS), Chat([*_SMALL_TALK, _QUESTION], _ALL_TOOLS)
    ),
    "several tool calls in one answer": [Chat([_QUESTION, *_THREE_CALLS], _ALL_TOOLS)],
    "several rounds of tool calls": _with_and_without_system(
        Chat([*_SMALL_TALK, _QUESTION, *_ONE_CALL, *_SPOKEN_CALL, *_ONE_CALL], _ALL_TOOLS),
        Chat([_QUESTION, *_SPOKEN_CALL, _answer("Done."), *_SMALL_TALK, _WHY], _ALL_TOOLS),
    ),
    "reasoning before a tool call": [
        Chat([_QUESTION, *_REASONED_CALL, _REASONED, _WHY, *_REASONED_CALL], _ALL_TOOLS)
    ],
}


def with_answer(content: str, reasoning: str = "") -> Chat:
    return Chat([_QUESTION, _answer(content, reasoning=reasoning), _WHY])


def mentioning(text: str) -> list[Chat]:
    """With `text` at both ends of the last question, and of the system prompt."""
    content = f"{text} Why? {text}"
    system = {"role": "system", "content": content}
    return [Chat([_QUESTION, _answer("Ash."), _user(content)]), Chat([system, _QUESTION])]
