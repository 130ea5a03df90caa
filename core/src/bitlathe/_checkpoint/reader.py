"""Open a quantized checkpoint in any installed format, ours or another tool's."""

import os
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from torch import Tensor

from bitlathe._model.files import ModelFiles
from bitlathe._model.model import Model
from bitlathe._model.skeleton import build_skeleton
from bitlathe._plan.contents import PackedLayer
from bitlathe._plan.schemes import declare_schemes
from bitlathe._plan.target import grid_limits
from bitlathe._plugins.discovery import Catalog
from bitlathe._plugins.selection import Plugins, bystanders
from bitlathe.contracts import GridLimits, Plan, QuantizedWeight, Scheme, Slot, TensorSpec
from bitlathe.errors import ModelError, RecipeError


class Checkpoint:
    """Presents each packed layer as if it were a `.weight`, so that it loads like any model."""

    def __init__(
        self,
        name: str | os.PathLike[str],
        trust_remote_code: bool,
        disabled: Sequence[str] = (),
        *,
        runnable: bool,
    ) -> None:
        self.files = ModelFiles(name)
        self.config = self.files.config.get("quantization_config")
        if not isinstance(self.config, dict):
            raise ModelError(
                f"{name} is not quantized: its config.json has no quantization_config."
            )
        catalog, method = Catalog(), self.config.get("quant_method")
        packers = [p for p in catalog.working("packer") if p.manifest.quant_method == method]
        if not packers:
            raise ModelError(f"No installed packer reads the format of {name} ({method}).")
        self.packer = packers[0]
        self.plugins = Plugins([self.packer, *bystanders(catalog, ["adapter"], disabled)])
        try:
            reading = self.plugins.call("read_config", document=self.config)
        except RecipeError as error:
            raise ModelError(f"{name} cannot be read: {error}") from None
        if reading is None:
            raise ModelError(f"The {self.packer} does not recognise the config of {name}.")
        if container := self.packer.manifest.container:
            self.files.open_container(container, self._open_container)
        else:
            self.files.open_weights()
        self.files.download(weights=True)

        self._describe = cache(self._ask_packer)
        probe = Scheme(reading.recipe.bits, reading.recipe.group_size or -1)
        width = 1024 * max(probe.group_size, 1)
        ending = "." + next(iter(self._ask_packer((1024, width), probe, GridLimits())))
        self._prefixes = {k.removesuffix(ending) for k in self.files.tensors if k.endswith(ending)}
        self.tensors = {
            key: spec
            for key, spec in self.files.tensors.items()
            if key.endswith(".bias") or key.rpartition(".")[0] not in self._prefixes
        }
        stand_in = TensorSpec((), GridLimits().scale_dtype)
        self.tensors |= {f"{prefix}.weight": stand_in for prefix in sorted(self._prefixes)}

        skeleton = build_skeleton(self.files, trust_remote_code, runnable=runnable)
        self.model = Model(self, skeleton, self.plugins)
        self.plan = Plan(
            model=self.files.name,
            source_folder=self.files.folder,
            recipe=reading.recipe,
            layout=self.model.layout,
            layers=[],
            limits=grid_limits([self.packer.capabilities({})], self.model.dtype),
            regroups=reading.regroups,
        )
        self.packed: list[PackedLayer] = []
        self.undeclared: list[str] = []
        """Layers that are packed although the config keeps them in float."""
        self.unpacked: list[str] = []
        """Layers that the config declares quantized although they are not packed."""
        self._match_layers()

    def read(self, name: str) -> Tensor:
        return self.files.read(name)

    def unpack(self, layer: PackedLayer) -> QuantizedWeight:
        names = {suffix: f"{layer.stored_name}.{suffix}" for suffix in layer.tensors}
        weight: QuantizedWeight = self.plugins.call(
            "unpack",
            tensors={suffix: self.read(name) for suffix, name in names.items()},
            shape=layer.spec.shape,
            scheme=layer.scheme,
            config=self.config,
        )
        return weight

    def _open_container(self, path: Path) -> Any:
        return self.plugins.call("open_container", path=path)

    def _ask_packer(self, shape: tuple[int, int], scheme: Scheme, limits: GridLimits) -> Any:
        return self.plugins.call(
            "describe_tensors", shape=shape, scheme=scheme, limits=limits, config=self.config
        )

    def _match_layers(self) -> None:
        stored = {key.removesuffix(".weight") for key in self.tensors if key.endswith(".weight")}
        self.strays = set(self._prefixes)
        """Packed tensors that belong to no layer of the model."""
        names = {
            spec: next((name for name in spec.spellings if name in stored), None)
            for spec in self.plan.layout.layers.values()
        }
        declare_schemes(self.plan, {s for s, name in names.items() if name in self._prefixes})
        split = {
            s.fused_into for s, name in names.items() if s.is_expert and name in self._prefixes
        }
        for layer in self.plan.layers:
            spec, name = layer.spec, names[layer.spec]
            is_split = spec.is_expert and spec.fused_into in split
            self.strays.discard(name or "")
            if name and name in self._prefixes and layer.scheme:
                tensors = self._describe(spec.shape, layer.scheme, self.plan.limits)
                self.packed.append(PackedLayer(spec, layer.scheme, name, tensors))
                self._add_part(spec.weight, partial(self._dequantize, self.packed[-1]))
            elif name in self._prefixes:
                self.undeclared.append(spec.name)
            elif layer.scheme or (is_split and not name):
                self.unpacked.append(spec.name)
            elif is_split:
                self._add_part(spec.weight, partial(self.read, f"{name}.weight"))
            if is_split and spec.bias and f"{name}.bias" in self.tensors:
                self._add_part(spec.bias, partial(self.read, f"{name}.bias"))

    def _add_part(self, slot: Slot, read: Any) -> None:
        self.model.parts.setdefault(slot.parameter, []).append((slot, read))

    def _dequantize(self, layer: PackedLayer) -> Tensor:
        return self.unpack(layer).dequantize()
