"""What steps decided, kept in the working folder so that a resumed run repeats it."""

import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from bitlathe._checkpoint.folder import write_whole
from bitlathe._model.folding import Rescaling
from bitlathe.contracts import Grid, Link


def write_rescalings(path: Path, rescalings: Sequence[Rescaling]) -> None:
    rows = [({**vars(link), "channels": torch.tensor(link.channels)}, s) for link, s in rescalings]
    write_whole(path, lambda temporary: torch.save(rows, temporary))


def read_rescalings(path: Path) -> list[Rescaling]:
    return [
        (Link(**fields | {"channels": tuple(fields["channels"].tolist())}), scales)
        for fields, scales in _read(path)
    ]


def write_grids(path: Path, grids: Mapping[str, Grid]) -> None:
    fields = {name: vars(grid) for name, grid in grids.items()}
    write_whole(path, lambda temporary: torch.save(fields, temporary))


def read_grids(path: Path) -> dict[str, Grid]:
    return {name: Grid(**fields) for name, fields in _read(path).items()}


def is_intact(path: Path) -> bool:
    """torch saves a zip file, which has checksums."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except (OSError, zipfile.BadZipFile):
        return False


def _read(path: Path) -> Any:
    return torch.load(path, weights_only=True)
