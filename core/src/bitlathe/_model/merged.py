"""A base model with an adapter merged into it, one tensor at a time."""

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import NoReturn

from torch import Tensor

from bitlathe import hooks
from bitlathe._model import side_files
from bitlathe._model.describe import tied_parameters
from bitlathe._model.files import ADAPTER_FILE, Access, Location, ModelFiles, copy_files, read_json
from bitlathe._model.model import Model
from bitlathe._model.stand_in import StandIn
from bitlathe._model.untying import untied
from bitlathe._plugins.selection import Plugins
from bitlathe._support.text import some
from bitlathe.contracts import Change, Slot, TensorSpec
from bitlathe.errors import ModelError


class AdapterFiles(ModelFiles):
    """A PEFT adapter's. They are small, so opening downloads them."""

    _CONFIG = ADAPTER_FILE
    _ENTRIES = ("adapter_model.safetensors", "adapter_model.bin")

    def __init__(self, model: Location, access: Access, revision: str | None = None) -> None:
        super().__init__(model, access, revision)
        entry = next((name for name in self._ENTRIES if name in self._names), None)
        if entry is None:
            raise ModelError(f"{self.name} lacks {self._ENTRIES[0]}: download or copy it again.")
        self._fetch([entry])
        self._open_only(entry, lambda _: self._reader(entry))
        self.download(weights=True)

    def _refuse_without_config(self) -> NoReturn:
        raise ModelError(f"{self.name} has no {ADAPTER_FILE}: pass a folder that PEFT has saved.")


class Merged(StandIn):
    def __init__(self, model: Model, adapter: AdapterFiles, plugins: Plugins) -> None:
        self._base, self._adapter = model.files, adapter
        self.base = self._base
        named = plugins.call(
            hooks.bitlathe_read_adapter,
            settings=adapter.config,
            tensors=adapter,
            layout=model.layout,
        )
        changes = _by_parameter(model, named or {}, adapter.name)
        notes = []
        if not _keeps_ties(model, changes):
            model = untied(model, plugins, runnable=False)
            notes.append("The adapter gives the tied output layer a weight of its own.")
        tensors = _MergedTensors(model, changes)
        if table := model.layout.embeddings:  # a fine-tune may have added tokens
            (key, *_) = model.source_tensors(table.weight.parameter)
            if added := tensors.specs()[key].shape[0] - table.shape[0]:
                config = self._base.config.get("text_config") or self._base.config
                config["vocab_size"] = model.text_config.vocab_size + added
        self._base.download(weights=False)
        super().__init__(adapter.name, adapter.access, tensors, self._fill)
        self.notes += [f"The adapter is merged into {self._base.name}.", *notes, *self._base.notes]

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
        """The base's side files, under the adapter's. Only the base's card says what it is."""
        base, adapter = self._base, self._adapter
        inherited = base.side_files()
        if adapter.has_tokenizer():
            inherited = side_files.beside_another_tokenizer(inherited, _has_template(adapter))
        if base.folder == adapter.folder:  # PEFT has written its card there, with local paths
            inherited = [name for name in inherited if name != "README.md"]
        copy_files(base.folder, inherited, folder)
        own = [name for name in adapter.side_files() if not side_files.is_document(name)]
        copy_files(adapter.folder, own, folder)
        config = {key: value for key, value in base.config.items() if key != "quantization_config"}
        (folder / "config.json").write_text(json.dumps(config))


def _has_template(files: ModelFiles) -> bool:
    settings = files.folder / "tokenizer_config.json"
    is_inline = settings.exists() and read_json(settings).get("chat_template")
    return bool(is_inline or any(files.folder.glob("chat_template.*")))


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
    if one.update or other.update or one.value is None or other.value is None:
        return False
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
            for key, slot in parts.items() if change.value is not None else ():
                shape = tuple(slot.view(change.value).shape)  # type: ignore[arg-type]
                self._specs[key] = replace(self._specs[key], shape=shape)

    def specs(self) -> dict[str, TensorSpec]:
        return self._specs

    def read(self, name: str) -> Tensor:
        if name not in self._parts:
            return self._model.stored.read(name)
        slot = self._parts[name]
        return slot.view(self._merged(slot.parameter)).to(self._specs[name].dtype).contiguous()

    def _merge(self, name: str) -> Tensor:
        change, model = self._changes[name], self._model
        if (value := change.value) is None:
            is_parameter = name in model.layout.sources
            read = model.stored.read
            value = model.conversion.build(name, read) if is_parameter else read(name)
        try:
            return change.update(value.float()) if change.update else value
        except RuntimeError as error:
            raise ModelError(
                f"The adapter does not fit {name} of {model.files.name} ({error}): pass the base "
                "that it was trained on, with --lora."
            ) from error
