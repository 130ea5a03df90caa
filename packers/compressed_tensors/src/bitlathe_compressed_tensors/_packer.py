from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bitlathe.contracts import (
    GridLimits,
    LayerSpec,
    Plan,
    PlannedLayer,
    QuantizedWeight,
    Reading,
    RunningModel,
    Runtime,
    Scheme,
    TensorSpec,
)
from bitlathe.hooks import hookimpl
from bitlathe.manifest import Activations, Options
from bitlathe_compressed_tensors import (
    _activations,
    _config,
    _dialect,
    _rotations,
    _runtimes,
    _servers,
    _weights,
)
from bitlathe_serving import loading, running


@dataclass(eq=False)
class CompressedTensors:
    options: Options

    @hookimpl
    def bitlathe_read_config(self, document: Mapping[str, Any]) -> Reading | None:
        return _dialect.read(document)

    @hookimpl
    def bitlathe_mix_layers(self, plan: Plan) -> list[PlannedLayer]:
        return [_servers.with_served_scales(layer) for layer in plan.layers]

    @hookimpl
    def bitlathe_write_config(self, plan: Plan) -> dict[str, Any]:
        return _config.write_config(plan)

    @hookimpl
    def bitlathe_write_model_config(
        self, plan: Plan, model_config: Mapping[str, Any]
    ) -> dict[str, Any]:
        return loading.with_stop(model_config, _runtimes.transformers_fault(plan))

    @hookimpl
    def bitlathe_start_runtime(
        self, runtime: Runtime, folder: Path, plan: Plan, trust_remote_code: bool
    ) -> AbstractContextManager[RunningModel] | None:
        return running.start(runtime, folder, plan, trust_remote_code)

    @hookimpl
    def bitlathe_check_runtimes(self, plan: Plan) -> list[Runtime]:
        return _runtimes.check_runtimes(plan)

    @hookimpl
    def bitlathe_count_splits(self, plan: Plan) -> list[int] | None:
        return [1] if plan.layout.rotations else None  # vLLM rotates only on one GPU

    @hookimpl
    def bitlathe_add_tensors(self, plan: Plan) -> dict[str, Tensor]:
        return _rotations.matrices(plan.layout)

    @hookimpl
    def bitlathe_name_layer(self, layer: LayerSpec) -> str | None:
        # transformers merges experts only from the names that the source gives them.
        return layer.source_name

    @hookimpl
    def bitlathe_describe_tensors(
        self, shape: tuple[int, int], scheme: Scheme, limits: GridLimits, config: Mapping[str, Any]
    ) -> dict[str, TensorSpec]:
        specs = _weights.describe(shape, scheme, limits, _config.is_in_words(scheme, config))
        if _dialect.has_group_index(config):  # only ever read: current releases refuse it
            specs["weight_g_idx"] = TensorSpec((shape[1],), torch.int32)
        return specs

    @hookimpl
    def bitlathe_pack(
        self, weight: QuantizedWeight, limits: GridLimits, config: Mapping[str, Any]
    ) -> dict[str, Tensor]:
        return _weights.pack(weight, limits, _config.is_in_words(weight.scheme, config))

    @hookimpl
    def bitlathe_unpack(
        self, tensors: Mapping[str, Tensor], shape: tuple[int, int], scheme: Scheme
    ) -> QuantizedWeight:
        return _weights.unpack(tensors, shape, scheme)

    @hookimpl
    def bitlathe_find_packed(self, specs: Mapping[str, TensorSpec]) -> set[str]:
        layers = set()
        for name, spec in specs.items():
            layer, _, suffix = name.rpartition(".")
            if suffix == "weight_packed" or (suffix == "weight" and spec.dtype.itemsize == 1):
                layers.add(layer)
        return layers

    @hookimpl
    def bitlathe_pack_range(
        self, low: Tensor, high: Tensor, role: str, scheme: Activations, limits: GridLimits
    ) -> dict[str, Tensor]:
        return _activations.pack_range(low, high, role, scheme, limits)

    @hookimpl
    def bitlathe_round_activations(
        self, values: Tensor, role: str, scheme: Activations, stored: Mapping[str, Tensor]
    ) -> Tensor:
        return _activations.round_activations(values, role, scheme, stored)
