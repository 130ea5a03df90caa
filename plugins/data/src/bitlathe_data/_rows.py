"""Recognise what a row holds: text, a chat, or token ids, perhaps with images."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Any

from bitlathe.contracts import Row
from bitlathe.errors import DataError
from bitlathe_data import _columns as columns
from bitlathe_data._cells import holds_content, holds_text, integers, is_blank, structure, text_of
from bitlathe_data._chats import (
    Message,
    as_chat,
    parse_history,
    parse_messages,
    parse_tools,
)
from bitlathe_data._parts import take_images

_IGNORED_LABEL = -100


class _Cells:
    """A row's filled cells. What is not taken from it has been left out."""

    def __init__(self, raw: Mapping[Any, Any]) -> None:
        self._spelling = {columns.normal(name): str(name) for name in raw}
        self._values = {columns.normal(k): v for k, v in raw.items() if not is_blank(v)}

    def first(self, names: Iterable[str]) -> str | None:
        return next((name for name in names if name in self._values), None)

    def take(self, *names: str) -> Any:
        name = self.first(names)
        return None if name is None else self._values.pop(name)

    def take_as(self, parse: Callable[[Any], list[Any]], *names: str) -> list[Any]:
        """Take a cell only if `parse` makes something of it."""
        name = self.first(names)
        if name is None or not (parsed := parse(self._values[name])):
            return []
        del self._values[name]
        return parsed

    def left_out(self) -> list[str]:
        left = (name for name, value in self._values.items() if holds_content(value))
        return [self._spelling[name] for name in left]


def parse_row(raw: Any, column: str | None, folder: Path) -> tuple[Row, list[str]]:
    """The row, and the columns whose content it leaves out. Paths are relative to `folder`."""
    if isinstance(raw, Row):
        return raw, []
    if not isinstance(raw, Mapping):
        return _parse_unnamed(raw), []
    columns.refuse_twins(raw, column)
    wanted = columns.leading(column)
    cells = _Cells(raw)
    transcript = cells.first(wanted if column else columns.TRANSCRIPTS)
    if transcript and cells.first([columns.AUDIO]) and transcript not in columns.CHATS:
        audio = _media(cells.take(columns.AUDIO), folder)
        return Row(text=text_of(cells.take(transcript)), audio=audio), cells.left_out()
    if raw and set(map(columns.normal, raw)).isdisjoint((*wanted, *columns.IMAGES)):
        raise DataError(_no_column(raw, column))

    name = cells.first(wanted)
    if name is None:
        row = Row()
    elif name == "input_ids":
        row = Row(token_ids=_unpadded(cells))
    elif name in columns.CHATS:
        row = _complete_chat(parse_messages(cells.take(name)), cells)
    elif name in columns.PROMPTS and not column:
        row = _parse_exchange(name, cells)
    elif name not in columns.TEXTS and (chat := cells.take_as(lambda v: as_chat(v) or [], name)):
        row = _complete_chat(chat, cells)
    else:
        row = _parse_cell(cells.take(name))
    row = _with_images(row, cells.take(*columns.IMAGES), folder)
    return row, cells.left_out()


def _no_column(raw: Mapping[Any, Any], column: str | None) -> str:
    wanted = column or "text, messages, prompt or the like"
    problem = f"it has no column named {wanted}, only {', '.join(map(str, raw)):.300}"
    return f"{problem}; pass --dataset-column with the one to read"


def _parse_unnamed(raw: Any) -> Row:
    """A row that is a bare value, or a list of cells as in pandas' orient="values"."""
    if not isinstance(raw, list | tuple):
        if isinstance(raw, str | int | float | None) or hasattr(raw, "reshape"):
            return _parse_cell(raw)
        return Row(token_ids=_token_ids(raw))
    if raw and isinstance(raw[0], Mapping):
        return Row(messages=parse_messages(raw))
    if not holds_text(raw):
        return Row(token_ids=_token_ids(raw))
    texts = [cell for cell in raw if holds_text(cell)]
    if len(texts) > 1:
        raise DataError(
            f"it has {len(texts)} cells of text and no column names; save each row as an "
            'object, as pandas does with orient="records"'
        )
    return _parse_cell(texts[0])


def _parse_cell(value: Any) -> Row:
    if isinstance(value, str | int | float | bytes | None):
        return Row(text=text_of(value))
    value = structure(value)
    if chat := as_chat(value):
        return Row(messages=chat)
    if holds_text(value):
        return Row(text=text_of(value))
    return Row(token_ids=_token_ids(value))


def _parse_exchange(name: str, cells: _Cells) -> Row:
    """A prompt and its answer in columns of their own."""
    prompt = cells.take(name)
    if chat := as_chat(prompt):
        return _complete_chat(chat, cells)
    if not isinstance(prompt, str | int | float) and not holds_text(structure(prompt)):
        return Row(token_ids=_token_ids(prompt) + cells.take_as(_ids_if_any, *columns.ANSWERS))
    paragraphs = [text_of(prompt)]
    if name == "instruction":
        paragraphs.append(text_of(cells.take("question")))
    paragraphs += [text_of(cells.take(context)) for context in columns.CONTEXTS]
    question = "\n\n".join(filter(None, paragraphs))
    return _complete_chat([{"role": "user", "content": question}], cells)


def _complete_chat(messages: list[Message], cells: _Cells) -> Row:
    """Add what other columns hold of the chat: its answer, history, system turn and tools."""
    if not messages:
        return Row()
    if messages[-1]["role"] != "assistant":
        answer = cells.take_as(_parse_answer, *columns.ANSWERS)
        # Preference data often repeats the prompt in front of the answer.
        is_whole = all(message in answer for message in messages)
        messages = answer if is_whole else messages + answer
    opening = list(takewhile(lambda message: message["role"] == "system", messages))
    turns = cells.take_as(parse_history, "history") + messages[len(opening) :]
    if not opening and (system := cells.take(*columns.SYSTEMS)):
        opening = [{"role": "system", "content": text_of(system)}]
    return Row(messages=opening + turns, tools=cells.take_as(parse_tools, *columns.TOOLS))


def _parse_answer(value: Any) -> list[Message]:
    if chat := as_chat(value):
        return chat
    return [{"role": "assistant", "content": text} for text in _answer_text(value) if text]


def _answer_text(value: Any) -> list[str]:
    # SQuAD lists each annotator's answer, with its place in the context.
    spans = structure(value) if "answer_start" in str(value)[:1000] else None
    if isinstance(spans, Mapping) and isinstance(spans.get("text"), list):
        return ["\n".join(dict.fromkeys(map(text_of, spans["text"])))]
    if isinstance(spans, list) and all(isinstance(span, Mapping) for span in spans):
        return ["\n".join(dict.fromkeys(text_of(span.get("text")) for span in spans))]
    return [text_of(value)]


def _token_ids(value: Any) -> list[int]:
    ids = integers(value)
    if ids is None:
        raise DataError(f"{value!r:.60} is not text, chat messages or a list of token ids")
    return ids


def _ids_if_any(value: Any) -> list[int]:
    return [] if holds_text(value) else integers(value) or []


def _unpadded(cells: _Cells) -> list[int]:
    ids = _token_ids(cells.take("input_ids"))
    if (cell := cells.take("attention_mask")) is not None:
        mask = integers(cell)
        if mask is None or len(mask) != len(ids):
            raise DataError(f"its attention_mask is not a 0 or 1 for each of {len(ids)} input_ids")
        return [token for token, attended in zip(ids, mask, strict=True) if attended]
    labels = cells.take_as(_ids_if_any, "labels")
    if len(labels) != len(ids):
        return ids
    start = _padding(ids, labels)
    stop = len(ids) - _padding(ids[::-1], labels[::-1])
    return ids[start:stop]


def _padding(ids: list[int], labels: list[int]) -> int:
    """How many tokens in front are padding. Prompts are unlabelled too, but do not repeat."""
    count = 0
    while count < len(ids) and ids[count] == ids[0] and labels[count] == _IGNORED_LABEL:
        count += 1
    return count if count > 1 else 0


def _with_images(row: Row, cell: Any, folder: Path) -> Row:
    if isinstance(cell, str):
        cell = structure(cell)
    listed = cell if isinstance(cell, list) else [cell]
    images = take_images(row.messages) + [image for image in listed if image is not None]
    if not images:
        return row
    if row.token_ids:
        raise DataError("a row with images needs text or messages, not input_ids")
    messages = row.messages or [{"role": "user", "content": row.text}]
    return replace(row, text="", messages=messages, images=[_media(i, folder) for i in images])


def _media(cell: Any, folder: Path) -> Any:
    """An image or a clip, perhaps as `datasets` stores one."""
    if isinstance(cell, Mapping) and "array" not in cell:
        cell = cell.get("bytes") or cell.get("path")
    return folder / cell if isinstance(cell, str | Path) else cell
