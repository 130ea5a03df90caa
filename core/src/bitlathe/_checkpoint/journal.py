"""What steps decided, kept in the working folder so that a resumed run repeats it."""

import io
import zipfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from bitlathe._checkpoint.folder import write_whole
from bitlathe._model.folding import Rescaling
from bitlathe._plan.blocks import Tuned
from bitlathe.contracts import Link

_PROGRESS = "progress"


def write_rescalings(path: Path, rescalings: Sequence[Rescaling]) -> None:
    rows = [({**vars(link), "channels": torch.tensor(link.channels)}, s) for link, s in rescalings]
    write_whole(path, lambda temporary: torch.save(rows, temporary))


def read_rescalings(path: Path) -> list[Rescaling]:
    return [
        (Link(**fields | {"channels": tuple(fields["channels"].tolist())}), scales)
        for fields, scales in _read(path)
    ]


@dataclass(frozen=True)
class TuningFile:
    """A `TuningJournal`: one zip file with a member for each block, which is replaced whole."""

    path: Path
    on_leader: Callable[[Callable[[], Any]], Any] = lambda action: action()

    def progress(self) -> tuple[int, int] | None:
        return self.on_leader(lambda: self._member(_PROGRESS) if self.path.exists() else None)

    def read(self, block: str) -> Tuned:
        return Tuned.from_plain(self.on_leader(partial(self._member, block)))

    def write(self, progress: tuple[int, int], blocks: Iterable[tuple[str, Tuned]]) -> None:
        members = chain([(_PROGRESS, progress)], ((name, own.plain()) for name, own in blocks))

        def fill(temporary: Path) -> None:
            with zipfile.ZipFile(temporary, "w") as archive:
                for name, value in members:
                    with archive.open(name, "w", force_zip64=True) as member:
                        torch.save(value, member)

        self.on_leader(partial(write_whole, self.path, fill))

    def _member(self, name: str) -> Any:
        with zipfile.ZipFile(self.path) as archive:
            return _read(io.BytesIO(archive.read(name)))


def is_intact(path: Path) -> bool:
    """torch saves a zip file, which has checksums."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except (OSError, zipfile.BadZipFile):
        return False


def _read(file: Path | io.BytesIO) -> Any:
    return torch.load(file, weights_only=True)
