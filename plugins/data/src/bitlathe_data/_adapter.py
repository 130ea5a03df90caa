"""Open a data source: a file, a Hub data set, or rows given in Python."""

import os
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from bitlathe.contracts import DataSource, Row
from bitlathe.errors import DataError
from bitlathe.hooks import hookimpl
from bitlathe.manifest import Options
from bitlathe_data._cells import trimmed
from bitlathe_data._chats import unusual
from bitlathe_data._columns import AUDIO
from bitlathe_data._files import FILE_ENDINGS, arrow_rows, read_file, refuse_lfs_pointer
from bitlathe_data._layouts import Layouts
from bitlathe_data._rows import parse_row

_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(eq=False)
class Data:
    options: Options
    _told: set[str] = field(default_factory=set, init=False)

    @hookimpl(trylast=True)
    def bitlathe_read_rows(self, data: DataSource, notice: Callable[[str], None]) -> Iterator[Row]:
        def tell(remark: str) -> None:
            message = f"In {data}, {remark}."
            if message not in self._told:
                self._told.add(message)
                notice(message)

        def leave_out(column: str) -> None:
            tell(f"the column {column!r:.60} is left out")

        path = Path(data.source).expanduser() if data.is_named else Path()
        folder = path.parent if os.path.isfile(path) else Path()
        raw_rows = _open(data, path, Layouts(data.column, leave_out), tell)
        for number, raw in enumerate(_naming_the_source(data, raw_rows), 1):
            try:
                row, left_out = parse_row(raw, data.column, folder)
            except DataError as error:
                raise DataError(f"Row {number} of {data}: {error}.") from None
            if data.column and not isinstance(raw, Mapping):
                tell("--dataset-column has no effect on rows without column names")
            for column in left_out:
                leave_out(column)
            for what in unusual(row.messages, row.tools):
                tell(f"the unusual {what} goes to the chat template as it is")
            yield _well_formed(row, tell)


def _open(
    data: DataSource, path: Path, layouts: Layouts, notice: Callable[[str], None]
) -> Iterator[Any]:
    if data.is_named and not os.path.isfile(path):
        is_id = re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", str(data.source))
        if not ((is_id and path.suffix.lower() not in FILE_ENDINGS) or os.path.isdir(path)):
            raise DataError(f"The data file {data.source} does not exist.")
        return _read_data_set(data, layouts)
    if data.config or data.split:
        raise DataError(f"--dataset-config and --dataset-split do not apply to {data}.")
    if data.is_named:
        return read_file(path, layouts, notice)
    source = data.source
    if isinstance(source, Mapping) or not hasattr(source, "__iter__"):
        raise DataError("A data set is a path, a Hub id or a list of rows.")
    # Iterating over a pandas DataFrame would give the names of its columns.
    if hasattr(source, "itertuples"):
        return _read_data_frame(source)
    return (row for value in source for row in layouts.rows(value))


def _naming_the_source(data: DataSource, rows: Iterator[Any]) -> Iterator[Any]:
    try:
        yield from rows
    except DataError as error:
        is_data_set = data.is_named and not os.path.isfile(Path(data.source).expanduser())
        name = f"the data set {data}" if is_data_set else data
        raise DataError(f"Cannot read {name}: {str(error).rstrip('.')}.") from error.__cause__


def _read_data_frame(frame: Any) -> Iterator[dict[Any, Any]]:
    for _, cells in frame.iterrows():
        yield dict.fromkeys(frame.columns) | cells.dropna().to_dict()


def _read_data_set(data: DataSource, layouts: Layouts) -> Iterator[Any]:
    try:
        import datasets
    except ImportError:
        raise DataError(
            "it is not a file. To read it as a Hub data set: pip install datasets"
        ) from None
    split = data.split or ("test" if data.held_out else "train")
    name = os.path.expanduser(data.source)
    try:
        rows = datasets.load_dataset(name, data.config, split=split, streaming=True)
        if isinstance((rows.features or {}).get(AUDIO), datasets.Audio):
            rows = rows.cast_column(AUDIO, datasets.Audio(decode=False))  # which needs no FFmpeg
        for row in rows:
            refuse_lfs_pointer(row.get("text"))
            yield from arrow_rows(row, layouts)
    except Exception as error:
        raise DataError(" ".join(str(error).split())) from error


def _well_formed(row: Row, notice: Callable[[str], None]) -> Row:
    """With accents composed, as models meet them, and without lone surrogates.

    No tokenizer takes one of those, which is what is left of an emoji cut in half.
    """

    def mend(value: Any) -> Any:
        if isinstance(value, list):
            return [mend(item) for item in value]
        if isinstance(value, Mapping):
            return {mend(key): mend(item) for key, item in value.items()}
        if not isinstance(value, str) or value.isascii():
            return value
        if _SURROGATE.search(value):
            notice("halves of characters (lone surrogates) are dropped")
            value = trimmed(value.encode("utf-16", "surrogatepass").decode("utf-16", "ignore"))
        return unicodedata.normalize("NFC", value)

    return replace(row, text=mend(row.text), messages=mend(row.messages), tools=mend(row.tools))
