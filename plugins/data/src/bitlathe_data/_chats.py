"""Bring messages and tools into the form in which a server gives them to a chat template."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from bitlathe.errors import DataError
from bitlathe_data._cells import is_blank, structure, text_of
from bitlathe_data._columns import normal
from bitlathe_data._parts import read_body

Message = dict[str, Any]

_TOOL_KEYS = ("id", "type", "function", "name", "description", "parameters", "strict", "arguments")
_USUAL_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "bot": "assistant",
    "ai": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "observation": "tool",
    "function": "tool",
    "function_response": "tool",
}
_BODIES = {"content", "value", "tool_calls", "function_call"}
_FLATTENED_CHAT = re.compile(r"""\s*\[?\s*\{\s*['"](role|content|from|value)['"]""")


def is_message(value: Any) -> bool:
    if not isinstance(value, Mapping):
        return False
    keys = set(map(normal, value))
    return bool(keys & {"role", "from"} and keys & _BODIES)


def as_chat(value: Any) -> list[Message] | None:
    """The messages of a cell that may as well hold plain text. None if it does."""
    if isinstance(value, str) and not _FLATTENED_CHAT.match(value):
        return None
    value = structure(value)
    turns = value if isinstance(value, list) else [value]
    return parse_messages(turns) if turns and is_message(turns[0]) else None


def parse_messages(value: Any) -> list[Message]:
    turns = structure(value)
    if isinstance(turns, str):
        raise DataError(f"the messages {turns[:60]!r} are neither JSON nor a Python list")
    if not isinstance(turns, list) or not all(isinstance(turn, Mapping) for turn in turns):
        raise DataError("its messages are not a list of objects with a role and content")
    return [_message(turn) for turn in turns]


def parse_history(value: Any) -> list[Message]:
    """Earlier turns, as messages or as LLaMA-Factory's [prompt, answer] pairs."""
    if chat := as_chat(value):
        return chat
    pairs = structure(value)
    if not isinstance(pairs, list):
        return []
    pairs = [structure(pair) for pair in pairs]
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        return []
    return [
        {"role": role, "content": text_of(text)}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def parse_tools(value: Any) -> list[dict[str, Any]]:
    """Empty if the cell holds something other than tool definitions."""
    tools = [structure(tool) for tool in _listed(value)]
    if not all(_names_a_function(tool) for tool in tools):
        return []
    return [_in_usual_order(_as_function(tool)) for tool in tools]


def unusual(messages: list[Message], tools: list[dict[str, Any]]) -> Iterator[str]:
    """What a server would not send, and may be a slip."""
    for message in messages:
        if message["role"] not in _USUAL_ROLES:
            yield f"role {message['role']!r:.40}"
    for tool in tools:
        for key in (*tool, *tool.get("function", ())):
            if key not in _TOOL_KEYS:
                yield f"key {key!r:.40} of a tool"


def _in_usual_order(tool: Mapping[str, Any]) -> dict[str, Any]:
    """Templates print tools and calls as JSON, and a server would have ordered their keys so."""
    ordered = {key: tool[key] for key in _TOOL_KEYS if key in tool} | dict(tool)
    if isinstance(function := ordered.get("function"), Mapping):
        ordered["function"] = _in_usual_order(function)
    return ordered


def _message(turn: Mapping[Any, Any]) -> Message:
    fields = {normal(key): value for key, value in turn.items() if value is not None}
    speaker = fields.pop("role", None) or fields.pop("from", None)
    if not speaker or not is_message(turn):
        raise DataError("each message needs a role and content (or from and value)")
    spelled = normal(speaker).rstrip(".:")
    role = _ROLES.get(spelled, spelled)
    content = fields.pop("content", None)
    if is_blank(content):
        content = fields.pop("value", content)
    calls = _listed(fields.pop("tool_calls", None)) or _listed(fields.pop("function_call", None))
    # ShareGPT writes a call as the text of a turn.
    if spelled == "function_call" and all(map(_names_a_function, _listed(content))):
        calls, content = calls + _listed(content), ""
    body = read_body(content, is_result=role == "tool")
    message = {**fields, "role": role, "content": body.content}
    if body.reasoning:
        thoughts = [text_of(fields.get("reasoning_content")), *body.reasoning]
        message["reasoning_content"] = "\n\n".join(filter(None, thoughts))
    if calls := calls + body.calls:
        message["tool_calls"] = [_tool_call(call) for call in calls]
    return message


def _tool_call(call: Any) -> dict[str, Any]:
    if not _names_a_function(call):
        raise DataError(f"the tool call {call!r:.60} names no function")
    call = _as_function(call)
    function = call["function"]
    arguments = function.get("arguments")
    if is_blank(arguments):
        arguments = {}
    # Some exports encode the arguments twice.
    while isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except ValueError:
            arguments = structure(arguments)
            break
    if not isinstance(arguments, Mapping):
        raise DataError(f"the arguments of its call to {function['name']} are not a JSON object")
    return _in_usual_order({**call, "function": {**function, "arguments": arguments}})


def _listed(value: Any) -> list[Any]:
    value = structure(value)
    if is_blank(value):
        return []
    return value if isinstance(value, list) else [value]


def _names_a_function(value: Any) -> bool:
    if not isinstance(value, Mapping):
        return False
    function = value.get("function", value)
    return isinstance(function, Mapping) and not is_blank(function.get("name"))


def _as_function(value: Mapping[str, Any]) -> dict[str, Any]:
    """OpenAI's nesting, which chat templates expect of both tools and calls."""
    if "function" in value:
        return dict(value)
    function = {key: item for key, item in value.items() if key not in ("id", "type")}
    identity = {"id": value["id"]} if "id" in value else {}
    return {**identity, "type": "function", "function": function}
