"""Make room in the output folder. Only what a run wrote, and nobody has changed, is deleted."""

import hashlib
import itertools
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from bitlathe._model.files import ADAPTER_FILE, INDEX_FILE, SINGLE_FILE, list_folder
from bitlathe._model.side_files import is_read_by_loaders
from bitlathe._recipe.record import RECORD_FILE, Record, read_record
from bitlathe._support.text import some
from bitlathe.errors import BitlatheError

KEPT_FOLDER = ".bitlathe-kept"
_WEIGHT_FILES = (SINGLE_FILE, INDEX_FILE, "model-[0-9]*-of-[0-9]*.safetensors")
_ANY_WEIGHTS = ("*.safetensors", INDEX_FILE, "pytorch_model*.bin*", "adapter_model.bin")


def with_digests(record: Record, folder: Path, timed_files: Collection[str]) -> Record:
    """Files that hold times get no digest, so that a repeated run writes the same record."""
    skipped = {RECORD_FILE, *timed_files}
    digests = {name: _digest(folder / name) for name in list_folder(folder) if name not in skipped}
    record = record.model_copy(update={"digests": digests})
    return record.model_copy(update={"digests": {**digests, RECORD_FILE: _own_digest(record)}})


def is_in_the_way(name: str, config_files: Collection[str]) -> bool:
    """Whether a loader would take this file for a part of the checkpoint beside it."""
    is_weights = "/" not in name and any(fnmatchcase(name, pattern) for pattern in _ANY_WEIGHTS)
    return is_weights or name in (ADAPTER_FILE, *config_files) or is_read_by_loaders(name)


def _is_weight_file(name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in _WEIGHT_FILES)


@dataclass
class Clearing:
    """What becomes of the files in a folder that a new checkpoint moves into."""

    folder: Path
    deleted: list[str] = field(default_factory=list)
    set_aside: list[str] = field(default_factory=list)
    """The user's files that are in the way."""
    left: list[str] = field(default_factory=list)
    """The user's files that stay, although a reader may take them for the new checkpoint's."""

    def carry_out(self) -> list[str]:
        """Returns what to tell the user."""
        numbered = (self.folder / KEPT_FOLDER / str(number) for number in itertools.count(1))
        shelf = next(path for path in numbered if not path.exists())
        # Without config.json the folder is no model, and the record says what else must go.
        order = {"config.json": -1, RECORD_FILE: 1}
        for name in sorted([*self.deleted, *self.set_aside], key=lambda name: order.get(name, 0)):
            if name in self.set_aside:
                (shelf / name).parent.mkdir(parents=True, exist_ok=True)
                (self.folder / name).replace(shelf / name)
            else:
                (self.folder / name).unlink(missing_ok=True)
        notices = []
        if self.set_aside:
            notices.append(f"Moved to {shelf}, as they may be yours: {some(self.set_aside, 8)}.")
        if self.left:
            notices.append(
                f"Left in {self.folder}, as they are yours: {some(self.left, 8)}. They are no part "
                "of the new checkpoint, and a reader may still use them."
            )
        return notices


def plan_clearing(
    folder: Path, arriving: Collection[str], config_files: Collection[str], inputs: Collection[Path]
) -> Clearing:
    record = None
    with suppress(BitlatheError):
        record = read_record(folder)
    protected = {path.resolve() for path in inputs}
    clearing = Clearing(folder)
    for name in list_folder(folder):
        is_input = (folder / name).resolve() in protected
        was_ours = record is not None and _was_written(record, name)
        misleads = is_in_the_way(name, config_files)
        if record and was_ours and not is_input and _is_unchanged(record, folder, name):
            clearing.deleted.append(name)
        elif name in arriving or (misleads and not is_input):
            clearing.set_aside.append(name)
        elif was_ours or misleads:
            clearing.left.append(name)
    return clearing


def _was_written(record: Record, name: str) -> bool:
    if name in record.files or name in record.digests:
        return True
    return not record.digests and _is_weight_file(name)


def _is_unchanged(record: Record, folder: Path, name: str) -> bool:
    path = folder / name
    if path.is_symlink():
        return False
    if name == RECORD_FILE:
        return record.digests.get(name) == _own_digest(record)
    if name in record.digests:
        return record.digests[name] == _digest(path)
    # What has no digest is unchanged if it is no newer than the last files of its run.
    if record.digests:
        last = [RECORD_FILE] if _is_unchanged(record, folder, RECORD_FILE) else []
    else:  # a record of version 1
        last = [name for name in (RECORD_FILE, "config.json") if (folder / name).exists()]
    times = [(folder / name).stat().st_mtime for name in last]
    return bool(times) and path.stat().st_mtime <= min(times)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _own_digest(record: Record) -> str:
    """Of the values that are not defaults, since a later version adds fields."""
    others = {name: digest for name, digest in record.digests.items() if name != RECORD_FILE}
    text = record.model_copy(update={"digests": others}).model_dump_json(
        exclude_defaults=True, exclude={"bitlathe_record"}
    )
    return hashlib.sha256(text.encode()).hexdigest()
