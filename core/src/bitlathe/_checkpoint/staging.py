"""One format's checkpoint, while it is in the working folder."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from bitlathe import hooks
from bitlathe._checkpoint.folder import write_json
from bitlathe._checkpoint.packing import pack_layer, unpack_layer
from bitlathe._checkpoint.private_settings import without_private
from bitlathe._checkpoint.shards import Shards
from bitlathe._model.files import copy_files, read_json
from bitlathe._model.model import Model
from bitlathe._plan.target import Target
from bitlathe._recipe.record import RECORD_FILE, Record
from bitlathe._support.tensors import in_pieces, require_finite
from bitlathe.contracts import QuantizedWeight, Slot
from bitlathe.errors import ModelError, RecipeError

_WITH_A_HEAD = ("ForCausalLM", "LMHeadModel")


class Staging:
    def __init__(self, target: Target, model: Model, staged: Path, scratch: Path) -> None:
        self.target, self.folder, self._model = target, staged / target.subfolder, model
        self._unused = set(model.conversion.unused)
        self._parameters = defaultdict(list)
        """For each stored tensor, the parameters that are made from it."""
        for name, keys in model.layout.sources.items():
            for key in keys:
                self._parameters[key].append(name)
        self._specs = target.tensors
        # A container is written at the end, from safetensors files that are then dropped.
        parent = scratch if target.packer.manifest.container else staged
        self.shards = Shards(parent / target.subfolder, self._specs)

    def write_weights(self, unit: str, weights: Mapping[str, QuantizedWeight]) -> None:
        for layer in self.target.units[unit].packed:
            self.shards.write_all(pack_layer(self.target, layer, weights[layer.spec.name]))

    def write_floats(self, unit: str | None, changed: Mapping[str, Tensor]) -> None:
        """Write what is not packed: the `changed` parameters, and the rest from the source."""
        contents, model = self.target.units[unit], self._model
        self.shards.write_all(contents.constants)
        copied = dict.fromkeys(contents.copied)
        for name in dict.fromkeys(
            p for key in contents.copied for p in self._parameters.get(key, ())
        ):
            tensor = changed[name] if name in changed else model.rewritten(name)
            if tensor is not None:
                for key, slot in self._stored_parts(name).items():
                    self._write_part(key, slot.view(tensor))
                    del copied[key]
        for key in copied:
            self._copy(key)
        wholes = model.read({s.parameter for s in contents.extracted.values()} - changed.keys())
        for key, slot in contents.extracted.items():
            self._write_part(key, slot.view({**wholes, **changed}[slot.parameter]))

    def write_vectors(self, vectors: Mapping[str, Tensor]) -> None:
        for name, vector in vectors.items():
            self._write_part(self._model.layout.sources[name][0], vector)

    def float_parameters(self, unit: str) -> set[str]:
        """Those of which `write_floats` stores some part."""
        contents = self.target.units[unit]
        copied = {name for key in contents.copied for name in self._parameters.get(key, ())}
        return copied | {slot.parameter for slot in contents.extracted.values()}

    def read_weights(self, unit: str) -> dict[str, QuantizedWeight]:
        weights = {}
        for layer in self.target.units[unit].packed:
            tensors = {key: self.shards.read(f"{layer.stored_name}.{key}") for key in layer.tensors}
            weights[layer.spec.name] = unpack_layer(self.target, layer, tensors)
        return weights

    def read_ranges(self, unit: str) -> dict[str, Tensor]:
        sites = self.target.units[unit].sites
        return {name: self.shards.read(name) for site in sites for name in site.stored_tensors}

    def read_vectors(self, unit: str) -> dict[str, Tensor]:
        sources = self._model.layout.sources
        return {name: self.shards.read(sources[name][0]) for name in self._model.vectors(unit)}

    def fill(self, side_files: Collection[str], mended: Mapping[str, Any], record: Record) -> None:
        """Add everything but the weights. `mended` are JSON documents, by their files' names."""
        files, target = self._model.files, self.target
        self.folder.mkdir(parents=True, exist_ok=True)
        if container := target.container:
            target.plugins.call(
                hooks.bitlathe_write_container,
                plan=target.plan,
                tensors=self.shards,
                path=self.folder / container,
            )
        copy_files(files.folder, side_files, self.folder)
        for name, document in mended.items():
            write_json(self.folder / name, document)
        for name in (name for name in side_files if name.endswith("config.json")):
            _remove_private(self.folder / name)
        for name in target.packer.manifest.config_files:
            write_json(self.folder / name, target.config)
        self.write_record(record)
        source = without_private(files.config) | self._corrected_class()
        config = target.plugins.call(
            hooks.bitlathe_write_model_config,
            plan=target.plan,
            model_config=source,
            config=target.config,
        )
        config = {**(config or source), "quantization_config": target.config}
        write_json(self.folder / "config.json", config)

    def write_record(self, record: Record) -> None:
        write_json(self.folder / RECORD_FILE, record.model_dump(mode="json"))

    def _corrected_class(self) -> dict[str, list[str]]:
        """For a decoder that was saved without its head, under the name of a class with one."""
        named = self._model.files.config.get("architectures") or ()
        if not self._model.layout.task or not any(name.endswith(_WITH_A_HEAD) for name in named):
            return {}
        return {"architectures": [type(self._model.skeleton).__name__]}

    def _stored_parts(self, parameter: str) -> dict[str, Slot]:
        if not (parts := self._model.stored_parts(parameter)):
            raise RecipeError(
                f"A step changes {parameter}, which stays in float and is stored in a form that "
                "cannot be written back: quantize it, or leave the step out."
            )
        return parts

    def _write_part(self, key: str, tensor: Tensor) -> None:
        self.shards.write(key, tensor.detach().to("cpu", self._specs[key].dtype))

    def _copy(self, key: str) -> None:
        """Copy byte for byte, a piece at a time."""
        for start, piece in in_pieces(self._model.stored.read, key):
            if key not in self._unused:
                require_finite(piece, f"The tensor {key} of {self._model.files.name}")
            self.shards.write(key, piece.to(self._specs[key].dtype), start)


def _remove_private(path: Path) -> None:
    with suppress(ModelError):  # no reader takes such a file either
        settings = read_json(path)
        if (public := without_private(settings)) != settings:
            write_json(path, public)
