"""A message's content, which may be a list of typed parts."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from bitlathe.errors import DataError
from bitlathe_data._cells import is_blank, structure, text_of
from bitlathe_data._columns import normal

Part = dict[str, Any]

# By each spelling of a part's type.
_KINDS = {
    **dict.fromkeys(("text", "input_text", "output_text", "refusal"), "text"),
    **dict.fromkeys(("image", "image_url", "input_image"), "image"),
    **dict.fromkeys(("reasoning", "thinking"), "reasoning"),
    **dict.fromkeys(("tool_call", "tool_use", "function_call"), "call"),
}
# A part holds its payload under one of these, or else under the name of its type.
_TEXT_KEYS = ("text", "value", "content")
_IMAGE_KEYS = ("image", "path", "url", "image_url", "value", "content")


@dataclass
class Body:
    content: str | list[Part]
    """Text, or parts of text and images. What else a part holds stays in it, to be reported."""
    reasoning: list[str] = field(default_factory=list)
    calls: list[Any] = field(default_factory=list)


def read_body(content: Any, is_result: bool) -> Body:
    """A tool's result may be records of any kind, which are no parts of a message."""
    if isinstance(content, Mapping) and _is_typed_part(content):
        content = [content]
    if not isinstance(content, list):
        return Body(text_of(content))
    records = [item for item in content if isinstance(item, Mapping)]
    if not all(map(_is_typed_part if is_result else _may_be_part, records)):
        return Body(text_of(content))

    parts: list[Part] = []
    body = Body(parts)
    for item in content:
        fields = _fields(item) if isinstance(item, Mapping) else {"text": item}
        spelled = normal(fields.pop("type", "image" if "image" in fields else "text"))
        kind = _KINDS.get(spelled)
        if kind == "text":
            text = _take(fields, *_TEXT_KEYS, spelled)
            # Parts are joined as they are, so their outer spaces count.
            text = text if isinstance(text, str) else text_of(text)
            parts.append({**fields, "type": "text", "text": text})
        elif kind == "image":
            parts.append(_image(fields))
        elif kind == "reasoning":
            body.reasoning.append(text_of(_take(fields, *_TEXT_KEYS, spelled) or fields or None))
        elif kind == "call":
            body.calls.append(_call(fields, spelled))
        else:
            raise DataError(
                f"a message holds a part of type {spelled}; text, image, reasoning and tool_call "
                "work"
            )
    return body


def take_images(messages: list[dict[str, Any]]) -> list[Any]:
    """Take images out of the messages' parts, leaving their markers."""
    parts = [p for m in messages if isinstance(m["content"], list) for p in m["content"]]
    return [part.pop("image") for part in parts if part["type"] == "image" and "image" in part]


def _fields(part: Mapping[Any, Any]) -> Part:
    return {normal(key): value for key, value in part.items() if value is not None}


def _is_typed_part(record: Mapping[Any, Any]) -> bool:
    return normal(_fields(record).get("type")) in _KINDS


def _may_be_part(record: Mapping[Any, Any]) -> bool:
    return not {"type", "text", "image"}.isdisjoint(map(normal, record))


def _take(fields: Part, *keys: str) -> Any:
    """The first that is filled, or else the first that is there."""
    present = [key for key in keys if key in fields]
    filled = [key for key in present if not is_blank(fields[key])]
    return fields.pop((filled or present)[0]) if present else None


def _image(fields: Part) -> Part:
    image = _take(fields, *_IMAGE_KEYS)
    if isinstance(image, Mapping) and "url" in image:  # OpenAI's nesting
        image = image["url"]
    return {**fields, "type": "image"} | ({} if is_blank(image) else {"image": image})


def _call(fields: Part, spelled: str) -> Any:
    if "name" not in fields and "function" not in fields:
        return structure(_take(fields, *_TEXT_KEYS, spelled))
    if "input" in fields:  # Anthropic's name
        fields["arguments"] = fields.pop("input")
    return fields
