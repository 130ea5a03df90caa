"""Open a data source: a file, a Hub data set, or rows given in Python."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bitlathe.contracts import DataSource, Row
from bitlathe.errors import DataError
from bitlathe.hooks import hookimpl
from bitlathe.manifest import Options
from bitlathe_data._files import FILE_ENDINGS, read_file
from bitlathe_data._rows import COLUMNS, parse_row


@dataclass(eq=False)
class Data:
    options: Options

    @hookimpl(trylast=True)
    def bitlathe_read_rows(self, data: DataSource, notice: Callable[[str], None]) -> Iterator[Row]:
        path = Path(data.source).expanduser() if data.is_named else Path()
        folder = path.parent if os.path.isfile(path) else Path()
        for number, raw in enumerate(_unwrapped(data, _open(data, path, notice)), 1):
            try:
                yield parse_row(raw, data.column, folder)
            except DataError as error:
                raise DataError(f"Row {number} of {data}: {error}.") from None


def _open(data: DataSource, path: Path, notice: Callable[[str], None]) -> Iterable[Any]:
    if data.is_named and not os.path.isfile(path):
        is_id = re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", str(data.source))
        if not ((is_id and path.suffix.lower() not in FILE_ENDINGS) or os.path.isdir(path)):
            raise DataError(f"The data file {data.source} does not exist.")
        return _open_data_set(data)
    if data.config or data.split:
        raise DataError(f"--dataset-config and --dataset-split do not apply to {data}.")
    if data.is_named:
        return read_file(path, [data.column.lower()] if data.column else COLUMNS, notice)
    if isinstance(data.source, Mapping) or not hasattr(data.source, "__iter__"):
        raise DataError("A data set is a path, a Hub id or a list of rows.")
    rows: Iterable[Any] = data.source
    return rows


def _unwrapped(data: DataSource, rows: Iterable[Any]) -> Iterator[Any]:
    """Open wrappers such as {"data": [rows]}."""
    known = {*COLUMNS, "images", (data.column or "").lower()}
    for row in rows:
        if isinstance(row, dict) and not known & {str(key).strip().lower() for key in row}:
            lists = [value for value in row.values() if isinstance(value, list)]
            if len(lists) == 1 and all(isinstance(r, dict | str) for r in lists[0]):
                yield from lists[0]
                continue
        yield row


def _open_data_set(data: DataSource) -> Iterator[Any]:
    try:
        import datasets
    except ImportError:
        raise DataError(
            f"{data.source} is not a file. To read it as a Hub data set: pip install datasets"
        ) from None
    split = data.split or ("test" if data.held_out else "train")
    try:
        yield from datasets.load_dataset(str(data.source), data.config, split=split, streaming=True)
    except Exception as error:
        reason = " ".join(str(error).split())
        raise DataError(f"Cannot read the data set {data.source}: {reason}") from error
