"""Open a model to quantize, or to compare with."""

import os
import re
import shlex
from pathlib import Path
from typing import Any, TypeAlias

from huggingface_hub.errors import RevisionNotFoundError
from transformers import PreTrainedModel

from bitlathe import hooks
from bitlathe._model.files import ADAPTER_FILE, Access, Location, ModelFiles, OnlyAnAdapter
from bitlathe._model.in_memory import InMemory
from bitlathe._model.merged import AdapterFiles, Merged, adapter_within
from bitlathe._model.model import Model
from bitlathe._model.skeleton import build_skeleton
from bitlathe._model.untying import untied, untied_if_apart
from bitlathe._plugins.discovery import Catalog
from bitlathe._plugins.selection import Plugins
from bitlathe._support.text import some
from bitlathe.contracts import StoredTensors
from bitlathe.errors import ModelError, RecipeError

Source: TypeAlias = Location | PreTrainedModel
"""A folder or a Hub id, of a model or of a LoRA; or a model object."""


def open_files(
    source: Source,
    access: Access,
    adapters: Plugins,
    revision: str | None = None,
    lora: Location | None = None,
    tokenizer: Any = None,
) -> ModelFiles:
    if not isinstance(source, str | os.PathLike):
        if revision or lora:
            raise RecipeError("A model object takes neither a revision nor a LoRA.")
        return InMemory(source, access, tokenizer)
    source = adapter_within(source)
    try:
        files: ModelFiles | None = ModelFiles(source, access, revision)
    except OnlyAnAdapter:
        files = None
    if files and not files.has_adapter:
        return merge(files, AdapterFiles(lora, access), adapters) if lora else files
    adapter = AdapterFiles(source, access, revision)
    base = files if files and files.has_weights else None
    if lora and not (base and AdapterFiles(lora, access, revision).folder == adapter.folder):
        raise ModelError(f"{source} holds an adapter itself, and only one is merged: drop --lora.")
    if base and not lora:
        _require_own_base(base, adapter, adapters)
    return merge(base, adapter, adapters)


def _require_own_base(weights: ModelFiles, adapter: AdapterFiles, adapters: Plugins) -> None:
    """The weights beside an adapter may have it in them already, and would then get it twice."""
    named, _ = adapters.call(hooks.bitlathe_find_base, settings=adapter.config) or ("", None)
    if named and not _is_named(weights, named):
        folder, base = shlex.quote(adapter.name), shlex.quote(named)
        raise ModelError(
            f"{adapter.name} holds both weights and an adapter of {named}, and nothing says "
            f"whether that is merged into them. If it is, pass {base} --lora {folder}, or move "
            f"{ADAPTER_FILE} away. If they are the base's own, pass {folder} --lora {folder}."
        )


def _is_named(files: ModelFiles, name: str) -> bool:
    """Whether `name` is these files' own, or that of a folder which they are a copy of."""
    if Path(name).name == Path(files.name).name:
        return True
    if files.on_hub or not Path(name, "config.json").is_file():
        return False
    other = ModelFiles(name, files.access)
    return (
        other.has_weights
        and other.specs() == files.specs()
        and other.revision() == files.revision()
    )


def merge(base: ModelFiles | None, adapter: AdapterFiles, adapters: Plugins) -> ModelFiles:
    """Without a base, into the one that the adapter names."""
    named = adapters.call(hooks.bitlathe_find_base, settings=adapter.config)
    if named is None:
        raise ModelError(
            f"{adapter.name} holds a PEFT adapter, and no plugin in this run merges it: install "
            "bitlathe's `lora` plugin, and leave it out of --disable."
        )
    advice = f"Pass the float base as MODEL, with --lora {shlex.quote(adapter.name)}."
    if not (base or named[0]):
        raise ModelError(f"{adapter.name} does not name its base model. {advice}")
    try:
        base = base or _open_base(*named, adapter.access)
        model = _described(base, adapters, runnable=False)
    except ModelError as error:
        raise ModelError(f"The base of {adapter.name} cannot be used. {error} {advice}") from error
    return Merged(model, adapter, adapters)


def _open_base(name: str, revision: str | None, access: Access) -> ModelFiles:
    # A folder has no revisions, and PEFT ignores one there too.
    if revision is None or os.path.isdir(os.path.expanduser(name)):
        return ModelFiles(name, access)
    try:
        return ModelFiles(name, access, revision)
    except ModelError as error:
        # Trainers write labels of their own there. A commit, though, stands for certain weights.
        is_commit = re.fullmatch(r"[0-9a-f]{7,40}", revision)
        if is_commit or not isinstance(error.__cause__, RevisionNotFoundError):
            raise
    base = ModelFiles(name, access)
    base.notes.append(f"{name} has no revision {revision!r}, so its main branch serves.")
    return base


def _described(files: ModelFiles, adapters: Plugins, runnable: bool) -> Model:
    tensors = _float_tensors(files, adapters)
    return Model(files, tensors, build_skeleton(files, adapters, runnable=runnable), adapters)


def open_model(files: ModelFiles, adapters: Plugins, *, runnable: bool) -> Model:
    model = untied_if_apart(_described(files, adapters, runnable), adapters, runnable)
    steps = (each for each in adapters.companions if each.of_kind("step"))
    if any(step.selected[0].manifest.unties(step.options[0]) for step in steps):
        tied, model = model, untied(model, adapters, runnable)
        model.is_untied = model is not tied
    if faults := model.faults():
        remedy = "download or copy the model again."
        if len(unknown := sorted(model.conversion.unused)) >= len(faults):
            remedy = (
                f"they have names such as {unknown[0]}, as a wrapper for training gives them. Take "
                "the plain model out of it, with any adapter merged, and call save_pretrained."
            )
        raise ModelError(
            f"The weights of {files.name} do not fit its config ({some(faults)}): {remedy}"
        )
    return model


def _float_tensors(files: ModelFiles, adapters: Plugins) -> StoredTensors:
    decoded = adapters.call(hooks.bitlathe_decode_source, tensors=files, config=files.config)
    declared = files.config.get("quantization_config")
    if declared and decoded is None:
        converting = " `bitlathe convert` changes its format." if _is_convertible(declared) else ""
        raise ModelError(
            f"{files.name} is already quantized ({declared.get('quant_method', 'unnamed')}), and "
            "quantizing twice compounds the loss: start from the model it was made from."
            + converting
        )
    if declared:
        _note_decoding(files, declared)
    tensors = decoded or files
    for name, spec in tensors.specs().items():
        if spec.dtype.is_floating_point and spec.dtype.itemsize == 1:
            raise ModelError(
                f"No adapter decodes {name}, which is {spec.dtype}: use a 16-bit copy of the model."
            )
    return tensors


def _note_decoding(files: ModelFiles, declared: dict[str, object]) -> None:
    # Some tools repeat the declaration under a key of their own, which the output must not keep.
    for key in [key for key, value in files.config.items() if value == declared]:
        if key != "quantization_config":
            del files.config[key]
    note = f"{files.name} is stored quantized, and is decoded as it is read."
    if note not in files.notes:
        files.notes.append(note)


def _is_convertible(declared: dict[str, object]) -> bool:
    packer = Catalog().reader_of(declared.get("quant_method"))
    if not packer:
        return False
    try:
        reading = Plugins([packer]).call(hooks.bitlathe_read_config, document=declared)
    except RecipeError:
        return False
    return reading is not None and packer.has_kinds_of(reading.recipe)
