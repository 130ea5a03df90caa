"""Read rows from data files, one at a time, so that a huge file is read only as far as needed."""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TextIO

from bitlathe.contracts import Row
from bitlathe.errors import DataError
from bitlathe_data._cells import is_blank, without_null_fields
from bitlathe_data._json import read_json
from bitlathe_data._layouts import Layouts
from bitlathe_data._tables import read_table
from bitlathe_data._text import open_text

_PROSE = (".txt", ".text", ".md", ".markdown", ".rst")
_TABLES = (".csv", ".tsv")
_JSON = (".json", ".jsonl", ".ndjson")
_KINDS = (*_PROSE, *_JSON, *_TABLES, ".parquet")
_LFS_POINTER = "version https://git-lfs.github.com/spec/"
# Where a text is cut decides its tokens, and an unfinished run resumes by their digest.
_PASSAGE = 1 << 16


def _open_zstandard(path: Path) -> Any:
    import pyarrow

    return io.BufferedReader(pyarrow.input_stream(path, compression="zstd"))


_DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstandard,
}
FILE_ENDINGS = (*_KINDS, *_DECOMPRESSORS)


def read_file(path: Path, layouts: Layouts, notice: Callable[[str], None]) -> Iterator[Any]:
    decompress = _DECOMPRESSORS.get(path.suffix.lower())
    kind = Path(path.stem if decompress else path.name).suffix.lower()
    if kind not in _KINDS:
        raise DataError(
            f"it is not a {', '.join(_KINDS[:-1])} or {_KINDS[-1]} file; unpack or export it "
            "as one of these, or give it the ending of what it holds"
        )

    @contextmanager
    def open_file() -> Iterator[TextIO]:
        with decompress(path) if decompress else path.open("rb") as file:
            yield open_text(file, notice)

    try:
        with path.open("rb") as start:
            refuse_lfs_pointer(start.read(len(_LFS_POINTER)).decode("latin-1"))
        if kind == ".parquet":
            if decompress:
                raise DataError(f"Parquet cannot be read inside {path.suffix}; unpack it")
            yield from _read_parquet(path, layouts)
        elif kind in _JSON:
            yield from read_json(open_file, replace(layouts, is_document=kind == ".json"), notice)
        elif kind in _TABLES:
            with open_file() as file:
                yield from read_table(file, layouts.column, notice)
        else:
            with open_file() as file:
                yield from _read_passages(file)
    except UnicodeError:
        raise DataError(
            "it is not UTF-8, UTF-16 or Windows-1252 text throughout; save it as UTF-8"
        ) from None
    except RecursionError:
        raise DataError("its values are nested too deeply") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise DataError(str(getattr(error, "strerror", None) or error)) from None


def refuse_lfs_pointer(text: Any) -> None:
    if isinstance(text, str) and text.startswith(_LFS_POINTER):
        raise DataError(
            "it holds a Git LFS pointer in place of the data; "
            "run `git lfs install` and `git lfs pull` in its repository"
        )


def arrow_rows(row: dict[str, Any], layouts: Layouts) -> Iterator[Any]:
    return layouts.rows({name: without_null_fields(cell) for name, cell in row.items()})


def _read_passages(file: TextIO) -> Iterator[Row]:
    while text := file.read(_PASSAGE) + file.readline(_PASSAGE):
        if not is_blank(text):
            yield Row(text=text, continues=True)


def _read_parquet(path: Path, layouts: Layouts) -> Iterator[Any]:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        with ParquetFile(path, buffer_size=1 << 20) as file:
            for batch in file.iter_batches(batch_size=64):
                for row in batch.to_pylist():
                    yield from arrow_rows(row, layouts)
    except pyarrow.ArrowException as error:
        raise DataError(f"it is not a readable Parquet file: {error}") from None
