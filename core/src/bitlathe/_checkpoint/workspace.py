"""A run's working folder inside the output: its lock, its resume state, and the final move."""

import json
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout
from pydantic import Field

from bitlathe._checkpoint.folder import sync, write_json
from bitlathe._checkpoint.replacing import is_in_the_way, plan_clearing
from bitlathe._checkpoint.shards import Shards
from bitlathe._model.files import WORK_FOLDER, list_folder
from bitlathe._plan.blocks import BlockRecord
from bitlathe._recipe.record import Provenance
from bitlathe._support.text import some
from bitlathe.contracts import Quality, Recipe, Rule
from bitlathe.errors import OutputError, RecipeError
from bitlathe.manifest import Options

STATE_VERSION = 2
_STATE_FILE = "state.json"
# A file may move, and activations may be kept anywhere, without changing the result.
_INCIDENTAL = {"source", "base", "dataset", "offload_activations", "calibration_tokens"}
# These change the bytes and not the meaning, so hours of work outlive an upgrade.
_TOLERATED = {"versions", "device"}
_WORDS = {
    "revision": "the model",
    "base_revision": "the base model",
    "data_digest": "the calibration data",
    "converted_from": "the checkpoint",
}


class _State(Options):
    version: int = STATE_VERSION
    recipe: Recipe
    provenance: Provenance
    allocation: list[Rule] = Field(default_factory=list)
    whole: bool = False
    """Whether the checkpoint is verified, and only the move into place is left."""
    withheld: dict[str, Quality] = Field(default_factory=dict)
    """Each format's score, if the whole checkpoint waits because one of them is ruined."""
    side_digest: str = ""
    """Of the source's side files, as that checkpoint got them."""


def begun_by_another_release(output: Path) -> Recipe | None:
    """The recipe of such an unfinished run. A `Workspace` explains a state that cannot be read."""
    with suppress(OSError, ValueError, RecipeError):
        stored = json.loads((output / WORK_FOLDER / _STATE_FILE).read_text())
        state = _State.parse(stored, "its state")
        if _release(state.provenance) != version("bitlathe"):
            return state.recipe
    return None


def _release(provenance: Provenance) -> str | None:
    return provenance.versions.get("bitlathe")


class Workspace:
    def __init__(
        self, output: Path, overwrite: bool, config_files: Collection[str], inputs: Collection[Path]
    ) -> None:
        self._inputs = inputs
        self._output, self._overwrite, self._config_files = output, overwrite, config_files
        self.folder = output / WORK_FOLDER
        self.spill, self.scratch = self.folder / "activations", self.folder / "scratch"
        self.staged = self.folder / "checkpoint"
        self.finished: dict[str, BlockRecord] = {}
        self._blocks, self._state_file = self.folder / "blocks", self.folder / _STATE_FILE
        self.tuning = self._blocks / "tuning.zip"
        self._state: _State | None = None

    def __enter__(self) -> Self:
        self._made_output = not self._output.exists()
        self.folder.mkdir(parents=True, exist_ok=True)
        self._lock = FileLock(self.folder / "lock", blocking=False)
        try:
            self._lock.acquire()
        except Timeout:
            raise OutputError(
                f"Another run is writing to {self._output}: wait for it, or choose another folder."
            ) from None
        try:
            self._load_state()
            shutil.rmtree(self.spill, ignore_errors=True)
            if not self.has_progress:
                self._clear()
        except BaseException:
            self._lock.release()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self.spill, ignore_errors=True)
        if not self.has_progress:
            self._clear()
        self._lock.release()
        if not self.has_progress:
            shutil.rmtree(self.folder, ignore_errors=True)
            if self._made_output:
                with suppress(OSError):
                    self._output.rmdir()

    @property
    def is_whole(self) -> bool:
        return self._state is not None and self._state.whole

    @property
    def withheld(self) -> Mapping[str, Quality]:
        return self._state.withheld if self._state else {}

    @property
    def has_progress(self) -> bool:
        """Whether there is work worth keeping: a finished block, or a budget's measuring."""
        return bool(self.finished or (self._state and self._state.allocation))

    def tolerated_changes(self, provenance: Provenance) -> list[str]:
        old = self._state.provenance if self._state else provenance
        keys = sorted([*_TOLERATED, "data_digest"])
        return [_WORDS.get(k, k) for k in keys if getattr(old, k) != getattr(provenance, k)]

    def check_names(self, subfolder: str, names: list[str]) -> None:
        """Refuse to replace anything, unless asked to or finishing our own interrupted move."""
        if self._overwrite or (self.is_whole and not self.withheld):
            return
        folder = self._output / subfolder
        if (folder / "config.json").exists():
            raise OutputError(f"{folder} already holds a model: pass --overwrite to replace it.")
        taken = {name for name in names if (folder / name).exists()}
        near = (path.relative_to(folder) for own in ("*", "*/*") for path in folder.glob(own))
        taken |= {p.as_posix() for p in near if is_in_the_way(p.as_posix(), self._config_files)}
        if taken:
            raise OutputError(
                f"{folder} already holds {some(sorted(taken))}: pass --overwrite to replace."
            )

    def begin(self, recipe: Recipe, provenance: Provenance) -> list[Rule]:
        """Take up the stored state if it belongs to this very run, or else start afresh."""
        state = _State(recipe=recipe, provenance=provenance)
        if self._state and self.has_progress:
            compared = {"recipe", "provenance"}
            old, new = (s.model_dump(include=compared) for s in (self._state, state))
            if _release(self._state.provenance) != _release(provenance):
                # Another release may read the very same file into other tokens.
                old["provenance"]["data_digest"] = provenance.data_digest
            if not (changes := list(_differences(old, new))):
                return self._state.allocation
            self._require_overwrite(some(changes, 6))
        self._clear()
        self._state = state
        return []

    def prepare(self, shards: list[Shards], allocation: list[Rule]) -> None:
        """Create the files that the blocks go into, unless an earlier attempt's are intact."""
        assert self._state
        state = self._state.model_copy(update={"allocation": allocation})
        if self.finished:
            if self.is_whole:
                return
            for files in shards if state.version == 1 else ():
                files.migrate()
            if all(files.is_intact() for files in shards):
                for files in shards:
                    files.write_headers()
                self._save(state)
                return
            self._require_overwrite("its working files")
            self._clear()
        self._save(state)
        for folder in (self._blocks, self.staged, self.scratch):
            shutil.rmtree(folder, ignore_errors=True)
        self._blocks.mkdir()
        for files in shards:
            files.create()

    def finish_block(self, number: int, name: str, record: BlockRecord) -> None:
        path = self._blocks / f"{number:05}.json"
        write_json(path, {"name": name, "record": record.model_dump()})
        self.finished[name] = record

    def forget_block(self, number: int, name: str) -> None:
        (self._blocks / f"{number:05}.json").unlink(missing_ok=True)
        self.finished.pop(name, None)

    def rescalings(self, number: int) -> Path:
        return self._blocks / f"{number:05}-rescalings.pt"

    def withhold(self, qualities: Mapping[str, Quality], side_digest: str) -> None:
        """Keep a whole checkpoint, so that a later run need only move it into place."""
        assert self._state
        for name in list_folder(self.staged):
            sync(self.staged / name)
        changes = {"whole": True, "withheld": dict(qualities), "side_digest": side_digest}
        self._save(self._state.model_copy(update=changes))

    def is_ready(self, side_digest: str) -> bool:
        """Whether only the move is left. The user may have mended a withheld one's tokenizer."""
        assert self._state
        return self.is_whole and (not self.withheld or self._state.side_digest == side_digest)

    def publish(self, subfolders: list[str]) -> list[str]:
        """Move the checkpoints into the output, and return notices. Safe to repeat."""
        assert self._state
        if self.withheld or not self.is_whole:
            for subfolder in subfolders:
                names = list_folder(self.staged / subfolder)
                self.check_names(subfolder, names)
                for name in names:
                    sync(self.staged / subfolder / name)
            self._save(self._state.model_copy(update={"whole": True, "withheld": {}}))
        notices = []
        for subfolder in subfolders:
            notices += self._move(self.staged / subfolder, self._output / subfolder)
        self._state, self.finished = None, {}
        return notices

    def _move(self, staged: Path, folder: Path) -> list[str]:
        if not (staged / "config.json").exists():
            return []
        names = [name for name in list_folder(staged) if not Path(name).name.startswith(".")]
        notices = []
        # The new files leave the working folder in one step each, the old ones go first.
        if not (staged / ".moving").exists():
            notices = plan_clearing(folder, names, self._config_files, self._inputs).carry_out()
            (staged / ".moving").touch()
        for name in sorted(names, key=lambda name: name == "config.json"):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (staged / name).replace(folder / name)
        return notices

    def _require_overwrite(self, changes: str) -> None:
        if not self._overwrite:
            raise OutputError(
                f"{self._output} holds an unfinished run, and this has changed since: {changes}. "
                "Repeat the earlier command, or pass --overwrite to start again."
            )

    def _save(self, state: _State) -> None:
        document = state.model_dump(mode="json") | {"version": STATE_VERSION}
        write_json(self._state_file, document)
        self._state = state

    def _clear(self) -> None:
        # The state goes first: without it, whatever else a crash leaves here means nothing.
        self._state_file.unlink(missing_ok=True)
        for folder in (self._blocks, self.staged, self.scratch):
            shutil.rmtree(folder, ignore_errors=True)
        self._state, self.finished = None, {}

    def _load_state(self) -> None:
        if not self._state_file.exists():
            return
        try:
            stored = json.loads(self._state_file.read_text())
            if stored["version"] > STATE_VERSION:
                raise ValueError(f"its format is version {stored['version']}, of a later bitlathe")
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
        if key in _TOLERATED:
            continue
        if isinstance(before, dict) and isinstance(after, dict):
            yield from _differences(before, after)
        elif before != after and key not in _INCIDENTAL:
            brief = not isinstance(before, tuple) and key not in _WORDS
            yield f"{key} (was {before}, now {after})" if brief else _WORDS.get(key, key)
