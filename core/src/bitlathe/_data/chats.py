"""A chat as the text that a server would give the model."""

import json
from collections.abc import Iterator
from typing import Any

from bitlathe.contracts import Row
from bitlathe.errors import DataError

Message = dict[str, Any]

# These say how a message or a part is to be read, or are checked in their own way.
_FRAMING = ("role", "content", "type", "text", "tool_calls", "id", "tool_call_id", "name")


def render_chat(tokenizer: Any, row: Row, open_reply: bool = False) -> tuple[str, list[str]]:
    """The text, and the parts of the row that have no place in it."""
    plain = [{**message, "content": _text_of(message["content"])} for message in row.messages]
    if not tokenizer.chat_template:
        text = "\n\n".join(_paragraphs(plain, row.tools))
        return text, list(fields_left_out(row.messages, text))
    # A multimodal template may read only lists of parts, and drop a plain string.
    in_parts = [{**m, "content": [{"type": "text", "text": m["content"]}]} for m in plain]
    reason = "it leaves out the messages' text"
    for messages in (plain, in_parts):
        try:
            text = tokenizer.apply_chat_template(
                messages, tools=row.tools or None, tokenize=False, add_generation_prompt=open_reply
            )
        except Exception as error:
            reason = str(error)
            continue
        if any(_appears(message["content"], text) for message in plain if message["content"]):
            return text, [*_left_out(plain, row.tools, text), *fields_left_out(row.messages, text)]
    raise DataError(f"The model's chat template refuses a row: {reason}")


def _paragraphs(messages: list[Message], tools: list[dict[str, Any]]) -> Iterator[str]:
    if tools:
        yield f"Tools: {_as_json(tools)}"
    for message in messages:
        calls = [_as_json(call.get("function", call)) for call in message.get("tool_calls", ())]
        reasoning = str(message.get("reasoning_content") or "")
        body = "\n".join(filter(None, [reasoning, message["content"], *calls]))
        yield f"{message['role'].title()}: {body}"


def _left_out(messages: list[Message], tools: list[dict[str, Any]], text: str) -> Iterator[str]:
    if not all(_name(tool) in text for tool in tools):
        yield "the rows' tools"
    for message in messages:
        if not _appears(message["content"], text):
            yield f"turns of the role {message['role']!r:.40}"
        elif not _appears(_reasoning_in(message["content"]), text):
            yield "the reasoning that opens some turns"
        if not all(_name(call) in text for call in message.get("tool_calls", ())):
            yield "tool calls"


def fields_left_out(messages: list[Message], text: str) -> Iterator[str]:
    """Further fields that hold words, such as a turn's reasoning or a part's annotations."""
    for message in messages:
        parts = message["content"] if isinstance(message["content"], list) else []
        for fields in (message, *(part for part in parts if part["type"] != "image")):
            for key, value in fields.items():
                if key not in _FRAMING and not all(_appears(own, text) for own in _words(value)):
                    yield f"the messages' {key!r:.40}"


def _reasoning_in(content: str) -> str:
    return content.rpartition("</think>")[0].strip().removeprefix("<think>")


def _words(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _words(item)
    elif isinstance(value, str) and any(map(str.isalpha, value)):
        yield value


def _appears(content: str, text: str) -> bool:
    """Judged by its end, since templates trim a turn or drop the reasoning that opens it."""
    ending = content.strip()[-20:].strip()
    return ending in text or _as_json(ending).strip('"') in text


def _name(tool: dict[str, Any]) -> str:
    return str(tool.get("function", tool).get("name", ""))


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _text_of(content: str | list[dict[str, Any]]) -> str:
    if isinstance(content, str):
        return content
    if any(part["type"] == "image" for part in content):
        raise DataError("A message has a place for an image, but its row holds none.")
    return "".join(str(part.get("text", "")) for part in content)
