"""Recognise what a row holds: text, a chat, or token ids, perhaps with images."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bitlathe.contracts import Row
from bitlathe.errors import DataError
from bitlathe_data._files import Passage

# In order of preference. `instruction` marks an Alpaca row, and `conversations` a ShareGPT one.
COLUMNS = (
    *("input_ids", "messages", "conversations", "conversation", "instruction"),
    *("text", "content", "prompt"),
)
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}


def parse_row(raw: Any, column: str | None, folder: Path) -> Row:
    """Image paths are relative to `folder`."""
    if not isinstance(raw, Mapping):
        return _parse_value(raw)
    fields = _lower_keys(raw)
    wanted = [column.strip().lower()] if column else COLUMNS
    if fields and not any(name in fields for name in (*wanted, "image", "images")):
        raise DataError(
            f"it has no column named {' or '.join(wanted)}, only {', '.join(map(str, raw))}; "
            "pass --dataset-column"
        )
    filled = {name: value for name, value in fields.items() if not _is_blank(value)}
    name = next((name for name in wanted if name in filled), None)
    if name is None:
        row = Row()
    elif name == "input_ids":
        row = Row(token_ids=_token_ids(filled[name]))
    elif name in ("messages", "conversations", "conversation"):
        row = Row(messages=_messages(filled[name]))
    elif name in ("instruction", "prompt") and not column:
        row = _parse_exchange(filled, name)
    else:
        row = _parse_value(filled[name])

    listed = filled.get("images", filled.get("image", []))
    images = [*_inline_images(row.messages), *(listed if isinstance(listed, list) else [listed])]
    if not images:
        return row
    if row.token_ids:
        raise DataError("a row with images needs text or messages, not input_ids")
    messages = row.messages or [{"role": "user", "content": row.text}]
    return Row(messages=messages, images=[_image(image, folder) for image in images])


def _lower_keys(mapping: Mapping[Any, Any]) -> dict[str, Any]:
    lowered = {}
    for key, value in mapping.items():
        name = str(key).strip().lower()
        if name in lowered and name in COLUMNS:
            raise DataError(f"two columns are named {name}")
        lowered[name] = value
    return lowered


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _parse_value(value: Any) -> Row:
    if _is_blank(value):
        return Row()
    if isinstance(value, str):
        return Row(text=str(value), continues=isinstance(value, Passage))
    if isinstance(value, int | float):
        return Row(text=str(value))
    if isinstance(value, list) and value and isinstance(value[0], Mapping):
        return Row(messages=_messages(value))
    return Row(token_ids=_token_ids(value))


def _parse_exchange(fields: Mapping[str, Any], name: str) -> Row:
    if not isinstance(fields[name], str):
        return _parse_value(fields[name])
    question = "\n\n".join(str(fields[key]) for key in (name, "input") if key in fields)
    answers = [fields[key] for key in ("output", "response", "completion") if key in fields]
    turns = [("system", fields.get("system")), ("user", question)]
    turns += [("assistant", answer) for answer in answers[:1]]
    return Row(messages=[{"role": role, "content": str(text)} for role, text in turns if text])


def _token_ids(value: Any) -> list[int]:
    if hasattr(value, "reshape"):
        value = value.reshape(-1).tolist()
    if isinstance(value, str):
        value = re.findall(r"""[^\s,;\[\]"']+""", value)
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], list):
        value = value[0]
    try:
        numbers = [float(item) for item in value]
        if all(number.is_integer() for number in numbers):
            return [int(number) for number in numbers]
    except (TypeError, ValueError, OverflowError):
        pass
    raise DataError(f"{value!r:.60} is not text, chat messages or a list of token ids")


def _messages(value: Any) -> list[dict[str, Any]]:
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise DataError(f"the messages {value!r:.60} are not JSON") from None
    if not isinstance(value, list) or not all(isinstance(turn, Mapping) for turn in value):
        raise DataError("its messages are not a list of objects with a role and content")
    messages = []
    for turn in map(_lower_keys, value):
        role = turn.pop("role", None) or turn.pop("from", None)
        if not role or not turn.keys() & {"content", "value", "tool_calls"}:
            raise DataError("each message needs a role and content (or from and value)")
        content = turn.pop("content", None) or turn.pop("value", None) or ""
        role = str(role).strip().lower()
        extras = {key: item for key, item in turn.items() if item is not None}
        content = [_part(part) for part in content] if isinstance(content, list) else str(content)
        messages.append({**extras, "role": _ROLES.get(role, role), "content": content})
    return messages


def _part(part: Any) -> dict[str, Any]:
    if not isinstance(part, Mapping):
        return {"type": "text", "text": str(part)}
    fields = {key: value for key, value in _lower_keys(part).items() if value is not None}
    fields["type"] = str(fields.get("type", "text")).lower()
    if fields["type"] not in ("text", "image"):
        raise DataError(f"a message holds a part of type {fields['type']}; text and image work")
    return fields


def _inline_images(messages: list[dict[str, Any]]) -> list[Any]:
    """Take images out of the messages' parts, leaving their markers."""
    parts = [p for m in messages if isinstance(m["content"], list) for p in m["content"]]
    return [part.pop(key) for part in parts for key in ("image", "path", "url") if key in part]


def _image(image: Any, folder: Path) -> Any:
    if isinstance(image, Mapping):
        image = image.get("bytes") or image.get("path")
    return folder / image if isinstance(image, str | Path) else image
