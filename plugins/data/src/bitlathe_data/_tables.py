"""Stream the rows of a CSV or TSV file."""

import csv
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import TextIO

from bitlathe.errors import DataError
from bitlathe_data import _columns as columns
from bitlathe_data._cells import is_blank, is_number

_TITLE_LINES = 10
_LONGEST_HEADER = 1 << 16
_LONGEST_CELL = 1 << 30
# With a single column no delimiter is in use, so an unquoted comma is text.
_NO_DELIMITER = "\x1f"
# A quoted cell that has swallowed this many whole rows was never meant to be one.
_SWALLOWED_ROWS = 1000


@dataclass(frozen=True)
class _Header:
    line: int
    delimiter: str
    names: list[str]
    known: set[str]

    @property
    def is_spaced(self) -> bool:
        """Whether a space follows each delimiter, as people type them."""
        return len(self.names) > 1 and all(name.startswith(" ") for name in self.names[1:])

    @property
    def reads_like_a_title(self) -> bool:
        is_prose = any(is_number(name) or name.startswith(" ") for name in self.names)
        return is_prose or not self.names[-1]


def read_table(
    file: TextIO, column: str | None, notice: Callable[[str], None]
) -> Iterator[dict[str, str]]:
    csv.field_size_limit(_LONGEST_CELL)
    start = list(islice(file, _TITLE_LINES))
    if all(map(is_blank, start)):
        return
    header = _find_header(start, column)
    if any(line.strip(",;|\t\n ") for line in start[: header.line - 1]):
        notice(f"line {header.line} is taken as the header, and what is above it as a title")
    columns.refuse_twins(header.names, column)
    names = _distinct(header.names)
    width = len(names)
    for line, cells in _records(chain(start[header.line :], file), header, notice):
        if not all(map(is_blank, cells[width:])):
            raise DataError(
                f"line {line}: {len(cells)} cells under {width} columns; quote the text"
            )
        if _bare(cells) == _bare(header.names) or all(map(is_blank, cells)):
            continue
        if any(cell in ("nan", "NaN") for cell in cells):
            notice("cells that hold only NaN are taken as empty")
            cells = ["" if cell in ("nan", "NaN") else cell for cell in cells]
        yield dict(zip(names, chain(cells, [""] * width), strict=False))


def _bare(cells: list[str]) -> list[str]:
    return [cell.strip() for cell in cells]


def _distinct(names: list[str]) -> list[str]:
    """A nameless or repeated column goes by its place, so that it can be named as left out."""
    return [
        name if name.strip() and name not in names[:place] else f"{name} #{place + 1}".strip()
        for place, name in enumerate(names)
    ]


def _find_header(lines: list[str], column: str | None) -> _Header:
    """The first line that names a column to read, unless it is a title that happens to."""
    found = (_as_header(number, line, column) for number, line in enumerate(lines, 1))
    candidates = [header for header in found if header]
    if not candidates:
        first_line = next(line for line in lines if not is_blank(line)).strip()
        wanted = column or "text, messages, prompt or the like"
        raise DataError(
            f"it has no header naming {wanted} in its first {_TITLE_LINES} lines, and starts with "
            f"{first_line[:100]!r}: add one, or pass --dataset-column with a name from its header"
        )
    first = candidates[0]
    for later in candidates[1:]:
        if later.reads_like_a_title or later.names == first.names:
            continue
        is_next = all(map(is_blank, lines[first.line : later.line - 1]))
        is_bare = all(len(name.split()) <= 1 for name in later.names)
        if first.reads_like_a_title and (is_bare or first.known & later.known):
            return later
        if is_next and is_bare and len(first.names) == 1 < len(later.names):
            return later
        if is_next and is_bare and first.known & later.known and len(later.names) > 1:
            raise DataError(
                f"lines {first.line} and {later.line} both look like its header; "
                "delete the one that is not"
            )
    return first


def _as_header(number: int, line: str, column: str | None) -> _Header | None:
    """The line, split by the delimiter that gives most cells with a known name among them."""
    headers = []
    for delimiter in "|;,\t":
        names = next(csv.reader([line[:_LONGEST_HEADER].strip("\n")], delimiter=delimiter), [])
        if known := set(map(columns.normal, names)).intersection(columns.leading(column)):
            headers.append(
                _Header(number, delimiter if len(names) > 1 else _NO_DELIMITER, names, known)
            )
    return max(headers, key=lambda header: len(header.names), default=None)


def _records(
    lines: Iterator[str], header: _Header, notice: Callable[[str], None]
) -> Iterator[tuple[int, list[str]]]:
    """Each record's first line and its cells.

    A spreadsheet quotes the cells of a TSV file, but many programs write them bare. The first
    quote that breaks the rules of quoting shows a file to be of the second kind.
    """
    record: list[str] = []

    def recorded() -> Iterator[str]:
        for line in lines:
            record.append(line)
            yield line
            if len(record) == _SWALLOWED_ROWS and _are_whole_rows(record, header):
                return

    number = header.line + 1
    try:
        for cells in csv.reader(
            recorded(), delimiter=header.delimiter, skipinitialspace=header.is_spaced, strict=True
        ):
            if len(record) > 1 and _are_whole_rows(record, header):
                raise DataError(
                    f"line {number}: a quote opens here and closes {len(record) - 1} rows below, "
                    "which would merge them; remove the quote, or save the data as JSON Lines"
                )
            yield number, cells
            number += len(record)
            record.clear()
        return
    except csv.Error as error:
        is_bare = header.delimiter == _NO_DELIMITER or _are_whole_rows(record[:2], header)
        if not is_bare:
            raise DataError(
                f"line {number}: a quoted cell does not end as it should ({error}); put the whole "
                'cell in quotes, and write each quote inside it as ""'
            ) from None
    notice(f"line {number} shows that its cells are not quoted, so quotes from there on are text")
    for place, line in enumerate(chain(record, lines), number):
        yield place, line.removesuffix("\n").split(header.delimiter)


def _are_whole_rows(lines: list[str], header: _Header) -> bool:
    """Whether each line has a tab between every two columns. Indented code does not count."""
    if header.delimiter != "\t":
        return False
    filled = [line for line in lines if line != "\n"]
    if any(line.startswith("\t") for line in filled[1:]):
        return False
    return all(line.count("\t") == len(header.names) - 1 for line in filled)
