"""The rows of a data source: the built-in corpus, or whatever an adapter reads."""

import gzip
import json
from collections.abc import Iterator
from importlib.resources import files

from torch import Tensor

from bitlathe import hooks
from bitlathe._plugins.selection import Plugins
from bitlathe.contracts import DataSource, Row
from bitlathe.errors import BitlatheError, DataError

# The corpus's last rows are for evaluation. Calibration never reads them.
_HELD_OUT_ROWS = 64


def read_rows(data: DataSource, plugins: Plugins) -> Iterator[Row]:
    is_token_matrix = isinstance(data.source, Tensor) and data.source.ndim == 2
    if data.source is not None and not is_token_matrix:
        return _adapted_rows(data, plugins)
    if data.config or data.split or data.column:
        raise DataError(
            f"--dataset-config, --dataset-split and --dataset-column do not apply to {data}."
        )
    return _token_rows(data.source) if is_token_matrix else _corpus_rows(data.held_out)


def _adapted_rows(data: DataSource, plugins: Plugins) -> Iterator[Row]:
    rows = plugins.call(hooks.bitlathe_read_rows, data=data, notice=plugins.notice)
    if rows is None:
        raise DataError(
            f"No adapter in this run reads {data}: install bitlathe's `data` plugin, and leave "
            "it out of --disable."
        )
    try:
        yield from rows
    except (BitlatheError, MemoryError):
        raise
    except Exception as error:
        raise DataError(f"Cannot read {data}: {type(error).__name__}: {error}") from error


def _token_rows(matrix: Tensor) -> Iterator[Row]:
    for row in matrix:
        if not row.long().eq(row).all():
            raise DataError("The given tensor holds fractions, which are no token ids.")
        yield Row(token_ids=row.long().tolist())


def _corpus_rows(held_out: bool) -> Iterator[Row]:
    packed = files("bitlathe").joinpath("_data/corpus.jsonl.gz").read_bytes()
    lines = gzip.decompress(packed).splitlines()
    for line in lines[-_HELD_OUT_ROWS:] if held_out else lines[:-_HELD_OUT_ROWS]:
        row = json.loads(line)
        yield Row(text=row.get("text", ""), messages=row.get("messages", []))
