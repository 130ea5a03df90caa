"""Turn a file's bytes into text, as far as it is read."""

import codecs
import io
import math
from collections.abc import Callable, Iterator
from typing import IO, Any, TextIO

import charset_normalizer

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
_BLOCK = 1 << 16
_LOOKAHEAD = 64


def open_text(file: IO[bytes], notice: Callable[[str], None]) -> TextIO:
    """UTF-8, UTF-16 or Windows-1252, with any line ending."""
    stream = io.BufferedReader(_Stream(_as_utf_8(file, notice)))
    return io.TextIOWrapper(stream, encoding="utf-8-sig")


def _as_utf_8(file: IO[bytes], notice: Callable[[str], None]) -> Iterator[bytes]:
    # Plain ASCII says nothing of the encoding, so the sample starts where it ends.
    while (block := file.read(_BLOCK)).isascii() and b"\0" not in block:
        if not block:
            return
        yield block
    ahead = file.read(_LOOKAHEAD)
    sample = block + _whole_characters(ahead)
    # No threshold: logs, code and tables are text, however messy they look as prose.
    matches = charset_normalizer.from_bytes(
        sample, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    if not matches:
        raise UnicodeError
    match = min(matches, key=_preference)
    if match.encoding == "cp1252":
        notice("it is read as Windows-1252; if it is in another encoding, save it as UTF-8")
    decoder = codecs.getincrementaldecoder(match.encoding)()
    block += ahead
    while block:
        yield decoder.decode(block).encode()
        block = file.read(_BLOCK)
    yield decoder.decode(b"", final=True).encode()


def _preference(match: charset_normalizer.CharsetMatch) -> tuple[bool, ...]:
    """The library ranks by likeness to prose, which takes a short "café" for Chinese UTF-16."""
    opening = str(match)[:2]
    return (
        not match.bom,
        "\0" in opening,
        match.encoding != "utf_8",
        match.encoding != "cp1252",
        opening[:1] > "\xff",
    )


def _whole_characters(ahead: bytes) -> bytes:
    """End a sample between two characters: half of one would rule out the right encoding."""
    if len(ahead) < _LOOKAHEAD:
        return ahead

    def fitness(cut: int) -> tuple[bool, ...]:
        splits_utf_8 = 0x80 <= ahead[cut] <= 0xBF and b"\0" not in ahead
        splits_utf_16 = cut % 2 or any(0xDC <= byte <= 0xDF for byte in ahead[cut : cut + 2])
        splits_utf_32 = cut % 4
        return not splits_utf_8, not splits_utf_16, not splits_utf_32

    return ahead[: max(range(_LOOKAHEAD - 1), key=fitness)]


class _Stream(io.RawIOBase):
    """Blocks of bytes as a file."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks = filter(None, blocks)
        self._block = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if count := self._block.readinto(buffer):
            return count
        self._block = io.BytesIO(next(self._blocks, b""))
        return self._block.readinto(buffer)
