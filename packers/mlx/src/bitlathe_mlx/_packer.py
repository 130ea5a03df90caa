"""w = scale * code + bias, with each row's codes as one stream of bits."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bitlathe.contracts import (
    Grid,
    GridLimits,
    Plan,
    QuantizedWeight,
    Reading,
    RunningModel,
    Runtime,
    Scheme,
    StoredTensors,
    TensorSpec,
    pack_bits,
    unpack_bits,
)
from bitlathe.hooks import hookimpl
from bitlathe.manifest import Options
from bitlathe_mlx import _config, _container, _model_config, _running, _runtimes


@dataclass(eq=False)
class Mlx:
    options: Options

    @hookimpl
    def bitlathe_read_config(self, document: Mapping[str, Any]) -> Reading | None:
        return _config.read_config(document)

    @hookimpl
    def bitlathe_write_config(self, plan: Plan) -> dict[str, Any]:
        return _config.write_config(plan)

    @hookimpl
    def bitlathe_write_model_config(
        self, plan: Plan, model_config: Mapping[str, Any], config: Mapping[str, Any]
    ) -> dict[str, Any]:
        return _model_config.for_mlx_lm(plan, model_config, config)

    @hookimpl
    def bitlathe_check_runtimes(self, plan: Plan) -> list[Runtime]:
        return [_runtimes.mlx_lm(plan)]

    @hookimpl
    def bitlathe_start_runtime(
        self, folder: Path, trust_remote_code: bool
    ) -> AbstractContextManager[RunningModel]:
        return _running.start(folder, trust_remote_code)

    @hookimpl
    def bitlathe_count_splits(self) -> list[int]:
        return [1]

    @hookimpl
    def bitlathe_describe_tensors(
        self, shape: tuple[int, int], scheme: Scheme, limits: GridLimits
    ) -> dict[str, TensorSpec]:
        rows, columns = shape
        by_group = TensorSpec((rows, scheme.groups(columns)), limits.scale_dtype)
        words = TensorSpec((rows, columns * scheme.bits // 32), torch.uint32)
        return {"weight": words, "scales": by_group, "biases": by_group}

    @hookimpl
    def bitlathe_pack(self, weight: QuantizedWeight, limits: GridLimits) -> dict[str, Tensor]:
        assert weight.grid.offsets is not None
        return {
            "weight": pack_bits(weight.codes, weight.scheme.bits).view(torch.uint32),
            "scales": weight.grid.scales.to(limits.scale_dtype),
            "biases": weight.grid.offsets.to(limits.scale_dtype),
        }

    @hookimpl
    def bitlathe_unpack(
        self, tensors: Mapping[str, Tensor], shape: tuple[int, int], scheme: Scheme
    ) -> QuantizedWeight:
        codes = unpack_bits(tensors["weight"].view(torch.int32), scheme.bits, shape[1])
        scales = tensors["scales"].float()
        grid = Grid(scales, torch.zeros_like(scales, dtype=torch.uint8), tensors["biases"].float())
        return QuantizedWeight(codes, grid, scheme)

    @hookimpl
    def bitlathe_find_packed(self, specs: Mapping[str, TensorSpec]) -> set[str]:
        return {name.removesuffix(".scales") for name in specs if name.endswith(".scales")}

    @hookimpl
    def bitlathe_write_container(self, plan: Plan, tensors: StoredTensors, path: Path) -> None:
        _container.write(plan, tensors, path)

    @hookimpl
    def bitlathe_open_container(self, path: Path, model: Any) -> StoredTensors:
        return _container.Container(path.parent, model.config)
