"""Tell a row from an object that holds many rows, such as {"data": [rows]} or pandas' orients."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from bitlathe.errors import DataError
from bitlathe_data import _columns as columns
from bitlathe_data._cells import holds_text
from bitlathe_data._chats import is_message

_ROW_LISTS = {
    *("data", "rows", "records", "items", "examples", "samples", "instances", "entries"),
    *("dataset", "train", "test", "validation", "texts", "documents", "paragraphs", "prompts"),
}
_LABEL_LISTS = {"tags", "labels", "keywords", "categories", "topics", "authors", "columns"}
_METADATA = {"id", "name", "version", "description", "license", "source", "url", "split", "type"}


@dataclass(frozen=True)
class Layouts:
    column: str | None
    leave_out: Callable[[str], None]
    is_document: bool = False
    """Whether an object is likely all of the data, as in a .json file, and not one row of it."""

    def rows(self, value: Any) -> Iterator[Any]:
        """The value itself if it is a row, or else the rows in it."""
        if not isinstance(value, dict):
            yield value
        elif (key := self.row_list(value)) is not None:
            yield from self.listed_rows(value, key, value[key])
        elif self.is_by_column(value):
            yield from transpose(value)
        elif self.is_by_index(value):
            yield from value.values()
        else:
            yield value

    def row_list(self, fields: dict[Any, Any]) -> Any:
        """The key under which an object lists rows, or None."""
        if columns.has_leading(fields, self.column):
            return None
        lists = [key for key, value in fields.items() if isinstance(value, list)]
        return next((key for key in lists if self._lists_rows(fields, key)), None)

    def listed_rows(self, fields: dict[Any, Any], key: Any, rows: Iterable[Any]) -> Iterator[Any]:
        names = fields["columns"] if is_split(fields) else None
        # These are how pandas describes the rows.
        described = ("columns", "index", "schema") if key == "data" else ()
        for name, value in fields.items():
            if name != key and name not in described and holds_text(value):
                self.leave_out(str(name))
        for row in rows:
            if names and isinstance(row, list):
                yield _named(names, row)
            elif isinstance(row, dict) and (inner := self.row_list(row)) is not None:
                yield from self.listed_rows(row, inner, row[inner])
            else:
                yield row

    def is_by_column(self, fields: dict[Any, Any]) -> bool:
        """pandas' default {column: {index: cell}}, or {column: [cells]}."""
        cells = list(fields.values())
        if cells and all(isinstance(column, dict) for column in cells):
            if any(columns.has_leading(column, self.column) for column in cells):
                return columns.has_leading(fields, self.column) and _is_numbered(cells[0])
            is_named = self.is_document and columns.has_leading(fields, self.column)
            return is_named or _is_numbered(cells[0])
        if not self.is_document or not all(isinstance(column, list) for column in cells):
            return False
        # One chat, or one row of token ids, is made of lists too.
        firsts = {columns.normal(name): column[0] for name, column in fields.items() if column}
        if any(isinstance(firsts.get(name), int | float) for name in columns.leading(self.column)):
            return False
        return bool(firsts) and not any(isinstance(cell, dict) for cell in firsts.values())

    def is_by_index(self, fields: dict[Any, Any]) -> bool:
        """{index: row}."""
        if not self.is_document or not fields or columns.has_leading(fields, self.column):
            return False
        return _is_numbered(fields) or all(map(self._is_row, fields.values()))

    def _lists_rows(self, fields: dict[Any, Any], key: Any) -> bool:
        name, items = columns.normal(key), fields[key]
        if name in _LABEL_LISTS or (items and is_message(items[0])):
            return False
        others = {columns.normal(k) for k, value in fields.items() if holds_text(value)} - {name}
        is_alone = others <= _METADATA
        if not items:
            return is_alone and name in _ROW_LISTS
        if isinstance(items[0], dict):
            is_likely = self.is_document and self._is_row(items[0])
            return is_alone or is_likely or name in _ROW_LISTS
        if name in _ROW_LISTS and (is_alone or self.is_document):
            return isinstance(items[0], str | list) or items[0] is None
        return is_alone and isinstance(items[0], str) and not self.column

    def _is_row(self, value: Any) -> bool:
        return isinstance(value, dict) and columns.has_leading(value, self.column)


def is_split(fields: Mapping[Any, Any]) -> bool:
    """pandas' orient="split" names the columns once, ahead of the rows."""
    return isinstance(fields.get("columns"), list)


def transpose(table: Mapping[Any, Any]) -> Iterator[dict[Any, Any]]:
    if len({len(cells) for cells in table.values()}) > 1:
        raise DataError(f"its columns {', '.join(map(str, table)):.200} differ in length")
    first: Any = next(iter(table.values()), [])
    for index in first if isinstance(first, dict) else range(len(first)):
        try:
            yield {name: cells[index] for name, cells in table.items()}
        except (KeyError, TypeError):
            raise DataError(f"not all of its columns have the index {index}") from None


def _named(names: list[Any], cells: list[Any]) -> dict[Any, Any]:
    columns.refuse_twins(names)
    if len(cells) != len(names):
        raise DataError(f"a row has {len(cells)} cells under {len(names)} columns")
    return dict(zip(map(str, names), cells, strict=True))


def _is_numbered(fields: dict[Any, Any]) -> bool:
    return bool(fields) and all(str(key).isdigit() for key in fields)
