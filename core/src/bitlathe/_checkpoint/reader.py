"""Open a quantized checkpoint in any installed format, ours or another tool's."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bitlathe import hooks
from bitlathe._checkpoint.lone_file import LoneFile
from bitlathe._model.activations import as_a_runtime
from bitlathe._model.files import Access, Location, ModelFiles
from bitlathe._model.model import Model
from bitlathe._model.skeleton import build_skeleton
from bitlathe._model.untying import untied_if_apart
from bitlathe._plan.contents import PackedLayer
from bitlathe._plan.schemes import declare_schemes
from bitlathe._plan.sites import list_sites
from bitlathe._plan.tables import with_embeddings
from bitlathe._plan.target import grid_limits
from bitlathe._plugins.discovery import Catalog, Plugin
from bitlathe._plugins.selection import Plugins, always_on
from bitlathe._recipe.patterns import LayerIndex
from bitlathe._recipe.record import read_record
from bitlathe.contracts import (
    GridLimits,
    LayerSpec,
    Layout,
    Plan,
    QuantizedWeight,
    Reading,
    Rotation,
    Scheme,
    StoredTensors,
    TensorSpec,
)
from bitlathe.contracts._recipe import scheme_fields
from bitlathe.errors import BitlatheError, ModelError, RecipeError
from bitlathe.manifest import WHOLE_ROW


@dataclass(frozen=True)
class _WithStandIns:
    """Lists each packed layer as one `.weight`, so that the model's layout comes out as usual."""

    files: ModelFiles
    packed: Collection[str]

    def specs(self) -> dict[str, TensorSpec]:
        specs = {
            key: spec
            for key, spec in self.files.tensors.items()
            if key.endswith(".bias") or key.rpartition(".")[0] not in self.packed
        }
        stand_in = TensorSpec((), torch.float16)
        return specs | {f"{name}.weight": stand_in for name in sorted(self.packed)}

    def read(self, name: str) -> Tensor:
        return self.files.read(name)


class Checkpoint:
    """Its `model` reads each packed layer dequantized, and so runs like any other."""

    def __init__(self, location: Location, access: Access, *, runnable: bool) -> None:
        catalog, path = Catalog(), Path(location).expanduser()
        self.files = (
            LoneFile(path, access, catalog) if path.is_file() else ModelFiles(location, access)
        )
        self.config: Any = self.files.config.get("quantization_config")
        if not isinstance(self.config, dict):
            raise ModelError(
                f"{location} is not quantized: its config.json has no quantization_config."
            )
        method = self.config.get("quant_method")
        if not (packer := catalog.reader_of(method) if method else self._find_packer(catalog)):
            raise ModelError(f"No installed packer reads the format of {location} ({method}).")
        self.packer = packer
        self.plugins = Plugins([packer, *always_on(catalog, ["adapter"], access.disabled)])
        reading = self._read_config(location)
        skeleton = build_skeleton(self.files, self.plugins, runnable=runnable)
        stored_packed = self._open_weights(reading, skeleton)

        stored = _WithStandIns(self.files, stored_packed)
        model = Model(self.files, stored, skeleton, self.plugins)
        self.model = untied_if_apart(model, self.plugins, runnable)
        self.model.layout.rotations = _rotations(reading, self.model.layout)
        names, capabilities = self._stored_names(), packer.capabilities({})
        draft = Plan(
            model=self.files.name,
            source_folder=self.files.folder,
            recipe=reading.recipe,
            layout=self.model.layout,
            layers=[],
            limits=grid_limits([capabilities], self.model.dtype),
            regroups=reading.regroups,
            fuses=capabilities.fuses,
        )
        packed_specs = {spec for spec, name in names.items() if name in stored_packed}
        self.plan = declare_schemes(draft, packed_specs, capabilities, reading.lists_floats)
        self.strays = stored_packed - set(names.values())
        """Packed tensors that belong to no layer of the model."""
        self.packed: list[PackedLayer] = []
        self.undeclared: list[str] = []
        """Layers that are packed although the config keeps them in float."""
        self.unpacked: list[str] = []
        """Layers that the config declares quantized although they are not packed."""
        self._match_layers(names, packed_specs)

        packed_names = {layer.spec: layer.stored_name for layer in self.packed}
        by_block = list_sites(self.plan, packed_names, self.plugins)
        self.sites = [site for sites in by_block.values() for site in sites]
        self.rounding = as_a_runtime(self.sites, self.files.read, self.plugins)
        for name in (name for site in self.sites for name in site.stored_tensors):
            self.model.tensors.pop(name, None)  # a conversion must not copy it as a float tensor

    def unpack(self, layer: PackedLayer) -> QuantizedWeight:
        names = {suffix: f"{layer.stored_name}.{suffix}" for suffix in layer.tensors}
        return self.plugins.call(
            hooks.bitlathe_unpack,
            tensors={suffix: self.files.read(name) for suffix, name in names.items()},
            shape=layer.spec.shape,
            scheme=layer.scheme,
            config=self.config,
        )

    def _find_packer(self, catalog: Catalog) -> Plugin | None:
        """For a config that names no method."""
        for packer in catalog.working("packer"):
            with suppress(RecipeError):
                reading = Plugins([packer]).call(hooks.bitlathe_read_config, document=self.config)
                if reading and reading.recipe.format == packer.name and not reading.lists_floats:
                    return packer
        return None

    def _read_config(self, location: Location) -> Reading:
        try:
            reading = self.plugins.call(hooks.bitlathe_read_config, document=self.config)
        except RecipeError as error:
            raise ModelError(f"{location} cannot be read: {error}") from None
        if reading is None:
            raise ModelError(f"The {self.packer} does not recognise the config of {location}.")
        if not self.packer.has_kinds_of(reading.recipe):
            raise ModelError(
                f"The {self.packer} does not read the float types or activations of {location}."
            )
        return reading

    def _open_weights(self, reading: Reading, skeleton: Any) -> set[str]:
        """Returns the stored names of the packed layers."""
        manifest = self.packer.manifest
        if manifest.container:
            opener = partial(self._open, skeleton)
            name = self._recorded_container(manifest.container_pattern or "") or manifest.container
            self.files.open_container(name, manifest.container_pattern, opener)
        specs = self.files.specs()
        self.files.download(weights=True)
        found = self.plugins.call(hooks.bitlathe_find_packed, specs=specs, config=self.config)
        if found is not None:
            return set(found)
        probe = Scheme(**{"group_size": WHOLE_ROW, **scheme_fields(reading.recipe)})
        limits = GridLimits(number_types=self.packer.capabilities({}).number_types)
        width = 1024 * max(probe.group_size, 1)
        ending = "." + next(iter(self._describe((1024, width), probe, limits)))
        return {key.removesuffix(ending) for key in specs if key.endswith(ending)}

    def _recorded_container(self, pattern: str) -> str | None:
        """The user may keep other files of its kind beside it."""
        with suppress(BitlatheError):  # the weights do not depend on the record
            if record := read_record(self.files.folder):
                return next((name for name in record.files if fnmatch(name, pattern)), None)
        return None

    def _open(self, skeleton: Any, path: Path) -> StoredTensors:
        return self.plugins.call(
            hooks.bitlathe_open_container, path=path, config=self.config, model=skeleton
        )

    def _describe(
        self, shape: tuple[int, int], scheme: Scheme, limits: GridLimits
    ) -> dict[str, TensorSpec]:
        return self.plugins.call(
            hooks.bitlathe_describe_tensors,
            shape=shape,
            scheme=scheme,
            limits=limits,
            config=self.config,
        )

    def _stored_names(self) -> dict[LayerSpec, str]:
        """The layers that are stored as tensors of their own, packed or not."""
        names = {}
        for spec in with_embeddings(self.model.layout).layers.values():
            if stored := [
                name for name in spec.spellings if f"{name}.weight" in self.model.tensors
            ]:
                names[spec] = stored[0]
        return names

    def _match_layers(self, names: dict[LayerSpec, str], packed: set[LayerSpec]) -> None:
        describe, model = cache(self._describe), self.model
        # Once one expert is packed, all of its block's are stored one by one.
        apart = (spec for spec in names if spec.weight.parameter not in model.layout.sources)
        split = {spec.fused_into for spec in (*packed, *apart) if spec.is_expert}
        for layer in self.plan.layers:
            spec, name = layer.spec, names.get(layer.spec, "")
            is_split = spec.is_expert and spec.fused_into in split
            if spec in packed and layer.scheme:
                tensors = describe(spec.shape, layer.scheme, self.plan.limits)
                self.packed.append(PackedLayer(spec, layer.scheme, name, tensors))
                model.add_part(spec.weight, partial(self._dequantize, self.packed[-1]))
            elif spec in packed:
                self.undeclared.append(spec.name)
            elif layer.scheme or (is_split and not name):
                self.unpacked.append(spec.name)
            elif is_split:
                model.add_part(spec.weight, partial(self.files.read, f"{name}.weight"))
            if is_split and spec.bias and f"{name}.bias" in model.tensors:
                model.add_part(spec.bias, partial(self.files.read, f"{name}.bias"))

    def _dequantize(self, layer: PackedLayer) -> Tensor:
        return self.unpack(layer).dequantize()


def _rotations(reading: Reading, layout: Layout) -> list[Rotation]:
    rotations = []
    for rule, side, declared in reading.rotations:
        for layer in LayerIndex(layout).find(rule):
            width = layer.shape[side == "input"]
            size = declared or width
            if layer.is_expert or size.bit_count() != 1 or width % size:
                raise ModelError(f"The declared rotation of {layer.name} cannot be run.")
            rotations.append(Rotation(layer.name, side, size))
    return rotations
