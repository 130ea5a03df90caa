"""Open a data source: the built-in corpus, a file, a Hub data set, or rows given in Python."""

import gzip
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

from bitlathe._data.files import FILE_ENDINGS, read_file
from bitlathe._data.rows import COLUMNS, Row, parse_row
from bitlathe._model.hub import looks_like_hub_id
from bitlathe.errors import DataError

# The corpus's last rows are for evaluation. Calibration never reads them.
_HELD_OUT_ROWS = 64


@dataclass(frozen=True)
class DataSource:
    source: Any = None
    config: str | None = None
    split: str | None = None
    column: str | None = None
    held_out: bool = False
    """For evaluation: the corpus's other part, and a data set's test split by default."""

    def __str__(self) -> str:
        if self.source is None:
            return f"the built-in corpus{' (held-out part)' * self.held_out}"
        return str(self.source) if self._is_named else "the given rows"

    @property
    def _is_named(self) -> bool:
        return isinstance(self.source, str | os.PathLike)

    def rows(self, notice: Callable[[str], None]) -> Iterator[Row]:
        path = Path(self.source).expanduser() if self._is_named else Path()
        folder = path.parent if os.path.isfile(path) else Path()
        for number, raw in enumerate(self._unwrapped(self._open(path, notice)), 1):
            try:
                yield parse_row(raw, self.column, folder)
            except DataError as error:
                raise DataError(f"Row {number} of {self}: {error}.") from None

    def _open(self, path: Path, notice: Callable[[str], None]) -> Iterable[Any]:
        if self._is_named and not os.path.isfile(path):
            is_id = looks_like_hub_id(str(self.source)) and path.suffix.lower() not in FILE_ENDINGS
            if not (is_id or os.path.isdir(path)):
                raise DataError(f"The data file {self.source} does not exist.")
            return self._open_data_set()
        if self.config or self.split:
            raise DataError(f"--dataset-config and --dataset-split do not apply to {self}.")
        if self._is_named:
            return read_file(path, [self.column.lower()] if self.column else COLUMNS, notice)
        if self.source is None:
            if self.column:
                raise DataError(f"--dataset-column does not apply to {self}.")
            packed = files("bitlathe").joinpath("_data/corpus.jsonl.gz").read_bytes()
            lines = gzip.decompress(packed).splitlines()
            part = lines[-_HELD_OUT_ROWS:] if self.held_out else lines[:-_HELD_OUT_ROWS]
            return map(json.loads, part)
        if isinstance(self.source, Mapping) or not hasattr(self.source, "__iter__"):
            raise DataError("A data set is a path, a Hub id or a list of rows.")
        rows: Iterable[Any] = self.source
        return rows

    def _unwrapped(self, rows: Iterable[Any]) -> Iterator[Any]:
        """Open wrappers such as {"data": [rows]}."""
        known = {*COLUMNS, "images", (self.column or "").lower()}
        for row in rows:
            if isinstance(row, dict) and not known & {str(key).strip().lower() for key in row}:
                lists = [value for value in row.values() if isinstance(value, list)]
                if len(lists) == 1 and all(isinstance(r, dict | str) for r in lists[0]):
                    yield from lists[0]
                    continue
            yield row

    def _open_data_set(self) -> Iterator[Any]:
        try:
            import datasets
        except ImportError:
            raise DataError(
                f"{self.source} is not a file. To read it as a Hub data set: pip install datasets"
            ) from None
        split = self.split or ("test" if self.held_out else "train")
        try:
            yield from datasets.load_dataset(
                str(self.source), self.config, split=split, streaming=True
            )
        except Exception as error:
            reason = " ".join(str(error).split())
            raise DataError(f"Cannot read the data set {self.source}: {reason}") from error
