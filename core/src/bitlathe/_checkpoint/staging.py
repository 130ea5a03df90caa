"""One format's checkpoint, while it is in the working folder."""

import shutil
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from bitlathe import hooks
from bitlathe._checkpoint.folder import write_json
from bitlathe._checkpoint.packing import pack_layer, unpack_layer
from bitlathe._checkpoint.shards import Shards
from bitlathe._model.model import Model
from bitlathe._plan.target import Target
from bitlathe._recipe.record import RECORD_FILE, Record
from bitlathe._support.tensors import in_pieces, require_finite
from bitlathe.contracts import QuantizedWeight


class Staging:
    def __init__(self, target: Target, model: Model, staged: Path, scratch: Path) -> None:
        self.target, self.folder, self._model = target, staged / target.subfolder, model
        self._unused = set(model.conversion.unused)
        # A container is written at the end, from safetensors files that are then dropped.
        parent = scratch if target.packer.manifest.container else staged
        self.shards = Shards(parent / target.subfolder, target.tensors)

    def write_weights(self, unit: str, weights: Mapping[str, QuantizedWeight]) -> None:
        for layer in self.target.units[unit].packed:
            self.shards.write_all(pack_layer(self.target, layer, weights[layer.spec.name]))

    def write_floats(self, unit: str | None, changed: Mapping[str, Tensor]) -> None:
        """Write what is not packed: the `changed` parameters, and the rest from the source."""
        contents, model = self.target.units[unit], self._model
        replaced = {model.layout.sources[name][0]: tensor for name, tensor in changed.items()}
        for key in contents.copied:
            if key in replaced:
                self.shards.write(key, replaced[key].to("cpu", contents.tensors[key].dtype))
            else:
                self._copy(key)
        wholes = model.read({slot.parameter for slot in contents.extracted.values()})
        for key, slot in contents.extracted.items():
            part = slot.view(wholes[slot.parameter])
            self.shards.write(key, part.to(contents.tensors[key].dtype))

    def read_weights(self, unit: str) -> dict[str, QuantizedWeight]:
        weights = {}
        for layer in self.target.units[unit].packed:
            tensors = {key: self.shards.read(f"{layer.stored_name}.{key}") for key in layer.tensors}
            weights[layer.spec.name] = unpack_layer(self.target, layer, tensors)
        return weights

    def read_vectors(self, unit: str) -> dict[str, Tensor]:
        sources = self._model.layout.sources
        return {name: self.shards.read(sources[name][0]) for name in self._model.vectors(unit)}

    def fill(self, side_files: Collection[str], record: Record) -> None:
        """Add everything but the weights."""
        files, target = self._model.files, self.target
        self.folder.mkdir(parents=True, exist_ok=True)
        if container := target.packer.manifest.container:
            target.plugins.call(
                hooks.bitlathe_write_container,
                plan=target.plan,
                tensors=self.shards,
                path=self.folder / container,
            )
        for name in side_files:
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(files.folder / name, self.folder / name)
        for name in target.packer.manifest.config_files:
            write_json(self.folder / name, target.config)
        self.write_record(record)
        config = {**_without_paths(files.config), "quantization_config": target.config}
        write_json(self.folder / "config.json", config)

    def write_record(self, record: Record) -> None:
        write_json(self.folder / RECORD_FILE, record.model_dump(mode="json"))

    def _copy(self, key: str) -> None:
        """Copy byte for byte, a piece at a time."""
        for start, piece in in_pieces(self._model.stored.read, key):
            if key not in self._unused:
                require_finite(piece, f"The tensor {key} of {self._model.files.name}")
            self.shards.write(key, piece, start)


def _without_paths(config: Mapping[str, Any]) -> dict[str, Any]:
    """transformers 4 saved the folder that a model was loaded from."""
    return {
        key: _without_paths(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not (key == "_name_or_path" and Path(str(value)).is_absolute())
    }
