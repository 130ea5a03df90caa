"""A chat as the text that a server would give the model."""

import json
from collections.abc import Iterator
from typing import Any

from bitlathe.contracts import Row
from bitlathe.errors import DataError

Message = dict[str, Any]


def render_chat(tokenizer: Any, row: Row, open_reply: bool = False) -> tuple[str, list[str]]:
    """The text, and the parts of the row that the model's template has no place for."""
    plain = [{**message, "content": _text_of(message["content"])} for message in row.messages]
    if not tokenizer.chat_template:
        return "\n\n".join(_paragraphs(plain, row.tools)), []
    # A multimodal template may read only lists of parts, and drop a plain string.
    in_parts = [{**m, "content": [{"type": "text", "text": m["content"]}]} for m in plain]
    reason = "it leaves out the messages' text"
    for messages in (plain, in_parts):
        try:
            text: str = tokenizer.apply_chat_template(
                messages, tools=row.tools or None, tokenize=False, add_generation_prompt=open_reply
            )
        except Exception as error:
            reason = str(error)
            continue
        if any(_appears(message["content"], text) for message in plain if message["content"]):
            return text, list(_left_out(plain, row.tools, text))
    raise DataError(f"The model's chat template refuses a row: {reason}")


def _paragraphs(messages: list[Message], tools: list[dict[str, Any]]) -> Iterator[str]:
    if tools:
        yield f"Tools: {_as_json(tools)}"
    for message in messages:
        calls = [_as_json(call.get("function", call)) for call in message.get("tool_calls", ())]
        body = "\n".join(filter(None, [message["content"], *calls]))
        yield f"{message['role'].title()}: {body}"


def _left_out(messages: list[Message], tools: list[dict[str, Any]], text: str) -> Iterator[str]:
    if not all(_name(tool) in text for tool in tools):
        yield "the rows' tools"
    for message in messages:
        if not _appears(message["content"], text):
            yield f"turns of the role {message['role']!r:.40}"
        if not all(_name(call) in text for call in message.get("tool_calls", ())):
            yield "tool calls"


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
