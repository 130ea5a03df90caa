"""Stream the rows of a JSON or JSON Lines file."""

import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from itertools import chain, islice
from typing import Any, TextIO

import ijson

from bitlathe.errors import DataError
from bitlathe_data._cells import holds_text
from bitlathe_data._chats import is_message
from bitlathe_data._columns import normal
from bitlathe_data._layouts import Layouts, is_split, transpose

Event = tuple[str, Any]
Opener = Callable[[], AbstractContextManager[TextIO]]

# The C backend garbles the text around half an emoji, and refuses integers above 64 bits.
_BACKEND = ijson.get_backend("python")
_PIECE = 1 << 16
_LARGEST_PIECE = 1 << 23
# Characters of an object that are read before it is judged to be one row or many.
_PREVIEW = 1 << 20
_IDS_PER_ROW = 1 << 16
_FIRST_PASS_ROWS = 1 << 13
# In a .json array, a message with any other field is a row of a table.
_MESSAGE_FIELDS = {"role", "content", "from", "value", "name", "tool_calls", "weight", "loss"}
_OPENINGS = ("start_map", "start_array")
_CLOSINGS = ("end_map", "end_array")


def read_json(open_file: Opener, layouts: Layouts, notice: Callable[[str], None]) -> Iterator[Any]:
    with open_file() as file:
        parser = _Parser(file, notice)
        for number, event in enumerate(parser.events):
            if event[0] == "start_array":
                yield from _array_rows(parser, layouts.is_document)
            elif event[0] == "start_map":
                yield from _object_rows(parser, layouts, None if number else open_file)
            else:
                yield event[1]


class _Parser:
    """ijson's events, and the values that they make up."""

    def __init__(self, file: TextIO, notice: Callable[[str], None]) -> None:
        self.position = 0
        self.events = self._parse(file, notice)

    def _parse(self, file: TextIO, notice: Callable[[str], None]) -> Iterator[Event]:
        piece, line = _skip_title(file, notice)
        if not piece:
            return
        events = ijson.sendable_list()
        parser = _BACKEND.basic_parse_coro(events, multiple_values=True, use_float=True)
        size, last_line = _PIECE, line
        try:
            # A line at a time, so that an error can name its line.
            while piece:
                last_line = line
                self.position += len(piece)
                # The parser frees its buffer only when a part ends outside a string, as one
                # side of a quote does. Otherwise a file of one long line takes quadratic time.
                for part in filter(None, piece.rpartition('"')):
                    parser.send(part.encode())
                # The parser scans an unfinished string anew with each piece.
                size = _PIECE if events else min(2 * size, _LARGEST_PIECE)
                yield from events
                events.clear()
                line += piece.endswith("\n")
                piece = file.readline(size)
            parser.close()
        except UnicodeError:
            raise
        except (ijson.JSONError, ValueError) as error:
            yield from events
            raise DataError(f"line {last_line}: not valid JSON ({_cause(error)})") from None
        finally:
            # A parser that is left midway complains of the missing end.
            with suppress(ijson.JSONError):
                parser.close()
        yield from events

    def members(self) -> Iterator[tuple[Any, Event]]:
        """The key and first event of each member of an open container. Read each in turn."""
        for event in self.events:
            if event[0] in _CLOSINGS:
                return
            yield (event[1], next(self.events)) if event[0] == "map_key" else (None, event)

    def items(self) -> Iterator[tuple[Any, Any]]:
        return ((key, self.value(event)) for key, event in self.members())

    def value(self, event: Event) -> Any:
        return _container(event, self.items()) if event[0] in _OPENINGS else event[1]


def _skip_title(file: TextIO, notice: Callable[[str], None]) -> tuple[str, int]:
    """The first piece of JSON, and its line."""
    may_be_title = True
    for line, piece in enumerate(iter(lambda: file.readline(_PIECE), ""), 1):
        if piece.isspace():
            continue
        if not (may_be_title and re.match(r'\s*[^\s\[{"].*\n', piece)):
            return piece, line
        notice("its first line is not JSON, and is taken as a title")
        may_be_title = False
    return "", 0


def _cause(error: Exception) -> str:
    if re.match(r"Unexpected symbol '[NI-]'", str(error)):
        return "JSON has no NaN, Infinity or None: write null in its place"
    if re.match(r"Unexpected symbol '[]},]'", str(error)):
        return "a comma too many, or a missing value"
    if str(error).startswith("Unexpected symbol '`'"):
        return "remove the Markdown fence around it"
    # The parser's offsets count from no place that an editor shows.
    return re.sub(r" at(:.*| \d+)$|: line .*", "", str(error))[:200]


def _container(opening: Event, items: Iterable[tuple[Any, Any]]) -> Any:
    if opening[0] == "start_map":
        return dict(items)
    return [value for _, value in items]


def _array_rows(parser: _Parser, is_document: bool) -> Iterator[Any]:
    """An array lists rows, unless it is itself one chat or a run of token ids."""
    values = (value for _, value in parser.items())
    for first in values:
        if is_message(first) and (not is_document or set(map(normal, first)) <= _MESSAGE_FIELDS):
            yield [first, *values]
        elif isinstance(first, int | float):
            yield [first, *islice(values, _IDS_PER_ROW)]
        else:
            yield first
            yield from values


def _object_rows(parser: _Parser, layouts: Layouts, reopen: Opener | None) -> Iterator[Any]:
    """A small object is read whole. A large one is streamed if its start shows many rows."""
    limit = parser.position + _PREVIEW
    fields: dict[str, Any] = {}
    for key, event in parser.members():
        if event[0] not in _OPENINGS:
            fields[key] = event[1]
            continue
        items = parser.items()
        head = []
        for item in items:
            head.append(item)
            if parser.position > limit:
                break
        fields[key] = _container(event, head)
        if parser.position <= limit:
            continue

        if key == "index" and is_split(fields):
            _skip(items)
        elif layouts.row_list(fields) == key:
            rows = (row for _, row in chain(head, items))
            yield from layouts.listed_rows(fields, key, rows)
            _leave_out_rest(parser, layouts)
            return
        elif reopen and layouts.is_document and layouts.is_by_column(fields):
            yield from _rows_by_column(reopen, layouts)
            _skip(chain(items, _skipped_members(parser)))
            return
        else:
            fields[key] = _container(event, chain(head, items))
            if layouts.is_by_index(fields):
                yield from fields.values()
                yield from (row for _, row in parser.items())
                return
    yield from layouts.rows(fields)


def _skip(items: Iterable[Any]) -> None:
    deque(items, maxlen=0)


def _skipped_members(parser: _Parser) -> Iterator[tuple[str, bool]]:
    """Pass over the rest of an object, giving each key and whether it holds text."""
    for key, event in parser.members():
        values = (value for _, value in parser.items()) if event[0] in _OPENINGS else [event[1]]
        yield key, sum(map(holds_text, values)) > 0


def _leave_out_rest(parser: _Parser, layouts: Layouts) -> None:
    for key, has_text in _skipped_members(parser):
        if has_text:
            layouts.leave_out(key)


def _rows_by_column(reopen: Opener, layouts: Layouts) -> Iterator[Any]:
    """A row's cells lie all over the file, so each pass keeps a slice of every column."""
    start, stop = 0, _FIRST_PASS_ROWS
    while True:
        table = {}
        with reopen() as file:
            parser = _Parser(file, notice=lambda _: None)
            next(parser.events)
            for key, event in parser.members():
                if event[0] in _OPENINGS:
                    cells = parser.items()
                    table[key] = _container(event, islice(cells, start, stop))
                    _skip(cells)
                elif holds_text(event[1]):
                    layouts.leave_out(key)
        rows = list(transpose(table))
        yield from rows
        if len(rows) < stop - start:
            return
        start, stop = stop, 4 * stop
