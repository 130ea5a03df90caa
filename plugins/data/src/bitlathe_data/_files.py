"""Read rows from data files, one at a time, so that a huge file is read only as far as needed."""

import codecs
import csv
import json
import re
from collections.abc import Callable, Collection, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from bitlathe.errors import DataError

FILE_ENDINGS = (".txt", ".json", ".jsonl", ".csv", ".tsv", ".parquet")
_CHUNK = 1 << 16
_MAX_ROW = 1 << 28
_TITLE_LINES = 10


class Passage(str):
    """A piece of one long text, which continues the piece before it."""


def open_text(path: Path) -> TextIO:
    """Open UTF-8 or UTF-16, with or without a byte-order mark, with any line ending."""
    with path.open("rb") as file:
        start = file.read(4)
    if start in (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE):
        encoding = "utf-32"
    elif start[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        encoding = "utf-16"
    elif b"\0" in start[:2]:
        encoding = "utf-16-be" if start[0] == 0 else "utf-16-le"
    else:
        encoding = "utf-8-sig"
    return path.open(encoding=encoding)


def read_file(path: Path, columns: Collection[str], notice: Callable[[str], None]) -> Iterator[Any]:
    """`columns` are the names, in lower case, by which a table's header is recognised."""
    kind = path.suffix.lower()
    if kind not in FILE_ENDINGS:
        raise DataError(f"{path} is not a .txt, .json, .jsonl, .csv, .tsv or .parquet file.")
    try:
        if kind == ".parquet":
            yield from _read_parquet(path)
            return
        with open_text(path) as file:
            if kind == ".txt":
                while text := file.read(_CHUNK) + file.readline(_CHUNK):
                    yield Passage(text)
            elif kind in (".csv", ".tsv"):
                yield from _read_table(file, path, columns)
            else:
                yield from _read_json(file, path, notice)
    except UnicodeError:
        raise DataError(f"{path} is not UTF-8 or UTF-16 text; save it as UTF-8.") from None
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror or error}.") from None


def _read_parquet(path: Path) -> Iterator[Any]:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        with ParquetFile(path, buffer_size=1 << 20) as file:
            for batch in file.iter_batches(batch_size=64):
                yield from batch.to_pylist()
    except pyarrow.ArrowException as error:
        raise DataError(f"{path} is not a readable Parquet file: {error}") from None


def _read_table(file: TextIO, path: Path, columns: Collection[str]) -> Iterator[dict[str, str]]:
    csv.field_size_limit(_MAX_ROW)
    start = list(islice(file, _TITLE_LINES))
    headers = [
        (len(cells), -number, delimiter, cells)
        for number, line in enumerate(start)
        for delimiter in ",;\t|"
        if (cells := next(csv.reader([line.strip("\n")], delimiter=delimiter), []))
        if any(cell.strip().lower() in columns for cell in cells)
    ]
    if not headers:
        if not "".join(start).strip():
            return
        raise DataError(
            f"{path} has no header naming one of {', '.join(columns)} in its first "
            f"{_TITLE_LINES} lines: add one, or pass --dataset-column."
        )
    first = max(header[1] for header in headers)
    width, _, delimiter, names = max(header for header in headers if header[1] == first)
    # With a single column no delimiter is in use, so an unquoted comma is text.
    lines = chain(start[1 - first :], file)
    reader = csv.reader(lines, delimiter=delimiter if width > 1 else "\x1f", strict=True)
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[width:]):
                raise csv.Error(f"{len(cells)} cells under {width} columns; quote the text")
            if cells != names and any(cell.strip() for cell in cells):
                yield dict(zip(names, chain(cells, [""] * width), strict=False))
    except csv.Error as error:
        raise DataError(f"{path}, line {reader.line_num + 1 - first}: {error}.") from None


def _read_json(file: TextIO, path: Path, notice: Callable[[str], None]) -> Iterator[Any]:
    """The values of one JSON array, or a sequence of values such as JSON Lines."""
    decode = json.JSONDecoder().raw_decode
    text, line = file.read(_CHUNK), 1
    if title := re.match(r'\s*[^\s\[{"].*\n', text):
        notice(f"The first line of {path} is not JSON, and is taken as a title.")
        text, line = text[title.end() :], 1 + title[0].count("\n")
    # A row of token ids starts with a digit; any other array holds the rows.
    opening = re.match(r"\s*\[(?!\s*\d)", text)
    if opening and path.suffix.lower() == ".jsonl" and re.match(r".*\]\s*\n\s*\[", text.lstrip()):
        opening = None
    position, between = opening.end() if opening else 0, re.compile(r"[\s,]*")
    while True:
        position = gap.end() if (gap := between.match(text, position)) else position
        if opening and text[position : position + 1] == "]":
            if (text[position + 1 :] + file.read(_CHUNK)).strip():
                raise DataError(f"{path} goes on after its JSON array ends.")
            return
        try:
            row, position = decode(text, position)
        except (ValueError, RecursionError) as error:
            at = getattr(error, "pos", position)
            # An error on the last line read may only mean that the row goes on.
            more = (
                "" if "\n" in text[at:].rstrip() else file.read(max(_CHUNK, len(text) - position))
            )
            if more and len(text) < _MAX_ROW:
                line += text.count("\n", 0, position)
                text, position = text[position:] + more, 0
            elif position == len(text) and not opening:
                return
            else:
                line += text.count("\n", 0, at)
                reason = getattr(error, "msg", "too deep or too large")
                raise DataError(f"{path}, line {line}: not valid JSON ({reason}).") from None
        else:
            yield row
