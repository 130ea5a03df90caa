"""A base model with an adapter merged into it, one tensor at a time."""

import json
import shlex
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor

from bitlathe import hooks
from bitlathe._model import side_files
from bitlathe._model.describe import tied_parameters
from bitlathe._model.files import ADAPTER_FILE, Access, Location, ModelFiles, read_json
from bitlathe._model.model import Model
from bitlathe._model.overlay import overlay, trained_config
from bitlathe._model.stand_in import StandIn
from bitlathe._model.untying import untied
from bitlathe._plugins.selection import Plugins
from bitlathe._support.text import some
from bitlathe.contracts import Change, Slot, TensorSpec
from bitlathe.errors import ModelError


class AdapterFiles(ModelFiles):
    """An adapter's. They are small, so opening downloads them."""

    _CONFIG = ADAPTER_FILE
    _ENTRIES = ("adapter_model.safetensors", "adapter_model.bin", "adapters.safetensors")

    def __init__(self, model: Location, access: Access, revision: str | None = None) -> None:
        super().__init__(adapter_within(model), access, revision)
        entry = next((name for name in self._ENTRIES if name in self._names), None)
        if entry is None:
            raise ModelError(f"{self.name} lacks {self._ENTRIES[0]}: download or copy it again.")
        self._fetch([entry])
        self._open_only(entry, lambda _: self._reader(entry))
        self.download(weights=True)

    def _refuse_without_config(self) -> NoReturn:
        raise ModelError(f"{self.name} has no {ADAPTER_FILE}: pass the folder of a saved LoRA.")

    def model_config(self) -> dict[str, Any]:
        """The one that a trainer has saved with it, or else an empty one."""
        if "config.json" not in self._names:
            return {}
        self._fetch(["config.json"])
        return read_json(self.folder / "config.json")

    def saved_with(self) -> tuple[Path, list[str]]:
        """The folder that holds its tokenizer and the like, if any does, and those files."""
        own, above = self.side_files(), self.folder.parent
        if self.on_hub or not all(map(side_files.is_document, own)) or not _has_peft_card(above):
            return self.folder, own
        names = [path.name for path in above.iterdir() if path.is_file()]
        names += [path.relative_to(above).as_posix() for path in above.glob("*templates/*.jinja")]
        return above, side_files.side_files(above, names)


def adapter_within(location: Location) -> Location:
    """PEFT saves a named adapter in a subfolder, below its card and the user's tokenizer."""
    folder = Path(location).expanduser()
    if any((folder / name).exists() for name in ("config.json", ADAPTER_FILE)):
        return location
    inside = sorted(path.parent for path in folder.glob(f"*/{ADAPTER_FILE}"))
    if len(inside) == 1 and _has_peft_card(folder):
        return inside[0]
    if inside:
        listed = some([path.name for path in inside])
        raise ModelError(
            f"{location} has adapters in its subfolders ({listed}): pass one of those."
        )
    return location


def _has_peft_card(folder: Path) -> bool:
    card = folder / "README.md"
    return card.is_file() and b"library_name: peft" in card.read_bytes()


class Merged(StandIn):
    def __init__(self, model: Model, adapter: AdapterFiles, plugins: Plugins) -> None:
        self._base, self._adapter = model.files, adapter
        self.base = self._base
        settings, layout = adapter.config, model.layout
        named = plugins.call(
            hooks.bitlathe_read_adapter, settings=settings, tensors=adapter, layout=layout
        )
        self._changed_config = plugins.call(
            hooks.bitlathe_change_config, settings=settings, tensors=adapter, layout=layout
        )
        changes = _by_parameter(model, named or {}, adapter.name)
        notes = []
        if not _keeps_ties(model, changes):
            model = untied(model, plugins, runnable=False)
            notes.append("The adapter gives the tied output layer a weight of its own.")
        tensors = _MergedTensors(model, changes)
        if table := model.layout.embeddings:  # a fine-tune may have added tokens
            (key, *_) = model.source_tensors(table.weight.parameter)
            added = tensors.specs()[key].shape[0] - table.shape[0]
            if added:
                _set_vocabulary(self._base.config, model.text_config.vocab_size + added)
            unsaved = [name for name, own in changes.items() if own.rows and own.value is None]
            if added > 0 and unsaved:
                notes.append(
                    f"The adapter adds {added} tokens, and does not hold {some(unsaved)}. Their "
                    "rows there start as the mean row, as when transformers resizes a model."
                )
        if self._base.config.get("quantization_config"):
            notes.append(
                "To merge into the base's float original instead, pass that as MODEL, with "
                f"--lora {shlex.quote(adapter.name)}."
            )
        self._base.download(weights=False)
        super().__init__(adapter.name, adapter.access, tensors, self._fill)
        self.unrounded = tensors.unrounded
        self.notes += [f"The adapter is merged into {self._base.name}.", *self._base.notes, *notes]

    @property
    def own_folders(self) -> list[Path]:
        return [self._base.folder, self._adapter.folder]

    def download(self, *, weights: bool) -> None:
        self._base.download(weights=weights)

    def bytes_to_download(self) -> int:
        return self._base.bytes_to_download()

    def require_unchanged(self) -> None:
        self._base.require_unchanged()
        self._adapter.require_unchanged()

    def revision(self) -> str:
        return self._adapter.revision()

    def _fill(self, folder: Path) -> None:
        overlay(self._base, *self._adapter.saved_with(), folder)
        base = self._base.config | dict(self._changed_config or {})
        config = trained_config(base, self._adapter.model_config())
        config.pop("quantization_config", None)
        (folder / "config.json").write_text(json.dumps(config))


def _set_vocabulary(config: dict[str, Any], size: int) -> None:
    """A multimodal config may state it twice."""
    text_config = config.get("text_config") or config
    text_config["vocab_size"] = size
    if "vocab_size" in config:
        config["vocab_size"] = size


def _by_parameter(model: Model, changes: Mapping[str, Change], adapter: str) -> dict[str, Change]:
    """A change to one expert's own stored tensor keeps that name."""
    found, strays = {}, []
    for name, change in changes.items():
        parameter = name if name in model.conversion.state else model.conversion.destination(name)
        is_part = parameter in model.layout.sources and not model.conversion.is_direct(parameter)
        if name in model.tensors and is_part:
            found[name] = change
        elif parameter and (name == parameter or not is_part):
            found[parameter] = change
        else:
            strays.append(name)
    if strays or not found:
        raise ModelError(
            f"{adapter} changes {some(strays) or 'nothing'}, for which {model.files.name} has no "
            "parameter. If that is a head of its own, such as a classifier's, merge it with PEFT's "
            "merge_and_unload() first. Otherwise pass the base that it was trained on, with --lora."
        )
    return found


def _keeps_ties(model: Model, changes: Mapping[str, Change]) -> bool:
    head = f"{model.layout.head}.weight"
    table = tied_parameters(model.skeleton).get(head)
    if table is None or changes.keys().isdisjoint([head, table]):
        return True
    one, other = (changes.get(name, Change()) for name in (head, table))
    if one.update is not other.update or one.rows != other.rows:
        return False
    if one.value is None or other.value is None:
        return one.value is other.value
    return one.value.equal(other.value)


class _MergedTensors:
    def __init__(self, model: Model, changes: Mapping[str, Change]) -> None:
        self._model, self._changes = model, changes
        self._specs = dict(model.tensors)
        self._parts: dict[str, Slot] = {}
        # Experts that are stored one by one are read in turn from their fused parameter.
        self._merged = lru_cache(1)(self._merge)
        for name, change in changes.items():
            if name in model.layout.sources:
                parts = model.stored_parts(name)
            elif name in model.tensors:
                parts = {name: Slot(name)}
            else:
                continue  # it is tied, and its partner has the same change
            if not parts:
                raise ModelError(
                    f"{model.files.name} stores {name} in a form that an adapter cannot be merged "
                    "into: merge it with PEFT's merge_and_unload(), and quantize that model."
                )
            self._parts |= parts
            for key, slot in parts.items():
                self._specs[key] = _changed_spec(self._specs[key], slot, change)
        self.unrounded = frozenset(filter(self._outdoes_its_type, self._parts))
        """Rounding these to 16 bits before they are quantized would undo much of a small change."""

    def specs(self) -> dict[str, TensorSpec]:
        return self._specs

    def read(self, name: str) -> Tensor:
        if name not in self._parts:
            return self._model.stored.read(name)
        slot = self._parts[name]
        dtype = torch.float32 if name in self.unrounded else self._specs[name].dtype
        return slot.view(self._merged(slot.parameter)).to(dtype).contiguous()

    def _outdoes_its_type(self, key: str) -> bool:
        change, dtype = self._changes[self._parts[key].parameter], self._specs[key].dtype
        is_finer = change.value is not None and change.value.dtype != dtype
        return dtype.is_floating_point and (is_finer or change.update is not None)

    def _merge(self, name: str) -> Tensor:
        change, model = self._changes[name], self._model
        if (value := change.value) is None:
            is_parameter = name in model.layout.sources
            read = model.stored.read
            value = model.conversion.build(name, read) if is_parameter else read(name)
            value = _resized(value, change.rows) if change.rows else value
        try:
            return change.update(value.float()) if change.update else value
        except (RuntimeError, IndexError) as error:
            raise ModelError(
                f"The adapter does not fit {name} of {model.files.name} ({error}): pass the base "
                "that it was trained on, with --lora."
            ) from error


def _changed_spec(spec: TensorSpec, slot: Slot, change: Change) -> TensorSpec:
    if change.value is not None:
        return replace(spec, shape=tuple(slot.view(change.value).shape))
    return replace(spec, shape=(change.rows, *spec.shape[1:])) if change.rows else spec


def _resized(table: Tensor, rows: int) -> Tensor:
    if rows <= len(table):
        return table[:rows]
    mean = table.mean(0, keepdim=True, dtype=torch.float32).to(table.dtype)
    return torch.cat([table, mean.expand(rows - len(table), *table.shape[1:])])
