"""A run's working folder inside the output: its lock, its resume state, and the final move."""

import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout
from pydantic import Field

from bitlathe._checkpoint.folder import sync, write_json
from bitlathe._checkpoint.shards import Shards
from bitlathe._recipe.record import Provenance
from bitlathe._text import some
from bitlathe.contracts import Recipe, TensorSpec
from bitlathe.errors import OutputError, RecipeError
from bitlathe.manifest import Options

WORK_FOLDER = ".bitlathe-work"
STATE_VERSION = 1
# What a replaced checkpoint may leave behind that a reader would prefer to the new files.
_OLD_CHECKPOINT = (
    "model.safetensors",
    "model.safetensors.index.json",
    "model-[0-9]*-of-[0-9]*.safetensors",
    "quantize_config.json",
    "quantization_config.json",
    "quant_config.json",
)
# A file may move, and activations may be kept anywhere, without changing the result.
_INCIDENTAL = {"source", "dataset", "offload_activations", "calibration_tokens"}
_WORDS = {"revision": "the model", "data_digest": "the calibration data"}


class BlockRecord(Options):
    notes: dict[str, list[str]] = Field(default_factory=dict)
    tokens_per_expert: dict[str, int] = Field(default_factory=dict)


class _State(Options):
    version: int = STATE_VERSION
    recipe: Recipe
    provenance: Provenance
    whole: bool = False
    """Whether the checkpoint is verified, and only the move into place is left."""


class Workspace:
    def __init__(self, output: Path, tensors: Mapping[str, TensorSpec], overwrite: bool) -> None:
        self._output, self._overwrite = output, overwrite
        self.folder = output / WORK_FOLDER
        self.spill = self.folder / "activations"
        self.shards = Shards(self.folder / "checkpoint", tensors)
        self.finished: dict[str, BlockRecord] = {}
        self._blocks, self._state_file = self.folder / "blocks", self.folder / "state.json"
        self._state: _State | None = None
        self._made_output = not output.exists()
        self._lock = FileLock(self.folder / "lock", blocking=False)

    def __enter__(self) -> Self:
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except Timeout:
            raise OutputError(
                f"Another run is writing to {self._output}: wait for it, or choose another folder."
            ) from None
        try:
            self._load_state()
        except BaseException:
            self._lock.release()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self.spill, ignore_errors=True)
        if not self.finished:
            self._clear()
        self._lock.release()
        if not self.finished:
            shutil.rmtree(self.folder, ignore_errors=True)
            if self._made_output:
                with suppress(OSError):
                    self._output.rmdir()

    @property
    def is_whole(self) -> bool:
        return self._state is not None and self._state.whole

    def check_names(self, names: list[str]) -> None:
        """Refuse to replace anything, unless asked to or finishing our own interrupted move."""
        if self._overwrite or self.is_whole:
            return
        if (self._output / "config.json").exists():
            raise OutputError(
                f"{self._output} already holds a model: pass --overwrite to replace it."
            )
        taken = [n for n in [*names, *self.shards.file_names] if (self._output / n).exists()]
        if taken := sorted({*taken, *(path.name for path in self._old_checkpoint())}):
            raise OutputError(
                f"{self._output} already holds {some(taken)}: pass --overwrite to replace."
            )

    def bytes_to_reserve(self) -> int:
        return 0 if self.finished else sum(self.shards.sizes.values())

    def begin(self, recipe: Recipe, provenance: Provenance) -> None:
        """Take up the stored state if it belongs to this very run, or else start afresh."""
        state = _State(recipe=recipe, provenance=provenance)
        shutil.rmtree(self.spill, ignore_errors=True)
        if self._state and self.finished:
            changes = list(_differences(self._state.model_dump(), state.model_dump()))
            if not (changes or self.is_whole or self.shards.is_intact()):
                changes = ["its working files"]
            if not changes:
                return
            if not self._overwrite:
                raise OutputError(
                    f"{self._output} holds an unfinished run, and this has changed since: "
                    f"{some(changes, 6)}. Repeat the earlier command, or pass --overwrite to "
                    "start again."
                )
        self._clear()
        self._blocks.mkdir()
        self.shards.create()
        self._save(state)

    def finish_block(self, name: str, record: BlockRecord) -> None:
        self.shards.sync()
        path = self._blocks / f"{len(self.finished):05}.json"
        write_json(path, {"name": name, "record": record.model_dump()})
        self.finished[name] = record

    def publish(self) -> None:
        """Move the checkpoint into the output, config.json last. Safe to repeat after a crash."""
        assert self._state
        staged = self.shards.folder
        paths = [path for path in sorted(staged.rglob("[!.]*")) if path.is_file()]
        if not self.is_whole:
            for path in paths:
                sync(path)
            self._save(self._state.model_copy(update={"whole": True}))
        if (staged / "config.json").exists():
            (self._output / "config.json").unlink(missing_ok=True)
            # The new files leave the working folder in one step each, the old ones go first.
            if not (self.folder / "moving").exists():
                for path in self._old_checkpoint():
                    path.unlink()
                (self.folder / "moving").touch()
        for path in sorted(paths, key=lambda path: path == staged / "config.json"):
            target = self._output / path.relative_to(staged)
            target.parent.mkdir(parents=True, exist_ok=True)
            path.replace(target)
        self.finished = {}

    def _old_checkpoint(self) -> list[Path]:
        return [path for pattern in _OLD_CHECKPOINT for path in self._output.glob(pattern)]

    def _save(self, state: _State) -> None:
        write_json(self._state_file, state.model_dump(mode="json"))
        self._state = state

    def _clear(self) -> None:
        # The state goes first: without it, whatever else a crash leaves here means nothing.
        self._state_file.unlink(missing_ok=True)
        (self.folder / "moving").unlink(missing_ok=True)
        for folder in (self._blocks, self.shards.folder):
            shutil.rmtree(folder, ignore_errors=True)
        self._state, self.finished = None, {}

    def _load_state(self) -> None:
        if not self._state_file.exists():
            return
        try:
            stored = json.loads(self._state_file.read_text())
            if stored["version"] != STATE_VERSION:
                raise ValueError(f"its format is version {stored['version']}, not {STATE_VERSION}")
            self._state = _State.parse(stored, "its state")
            for path in sorted(self._blocks.glob("[0-9]*.json")):
                block = json.loads(path.read_text())
                self.finished[block["name"]] = BlockRecord.parse(block["record"], path.name)
        except (ValueError, LookupError, TypeError, RecipeError) as error:
            if not self._overwrite:
                raise OutputError(
                    f"The unfinished run in {self._output} cannot be resumed ({error}): "
                    "pass --overwrite to start again."
                ) from error
            self._clear()


def _differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
    for key in dict.fromkeys([*old, *new]):
        before, after = old.get(key), new.get(key)
        if isinstance(before, dict) and isinstance(after, dict):
            yield from _differences(before, after)
        elif before != after and key not in _INCIDENTAL and key != "whole":
            brief = not isinstance(before, tuple) and key not in _WORDS
            yield f"{key} (was {before}, now {after})" if brief else _WORDS.get(key, key)
