import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bitlathe.contracts import (
    Grid,
    GridLimits,
    LayerSpec,
    Plan,
    QuantizedWeight,
    Reading,
    Runtime,
    Scheme,
    TensorSpec,
    pack_bits,
    unpack_bits,
)
from bitlathe.hooks import hookimpl
from bitlathe.manifest import Options
from bitlathe_compressed_tensors import _config, _dialect


@dataclass(eq=False)
class CompressedTensors:
    options: Options

    @hookimpl
    def bitlathe_read_config(self, document: Mapping[str, Any]) -> Reading | None:
        return _dialect.read(document)

    @hookimpl
    def bitlathe_write_config(self, plan: Plan) -> dict[str, Any]:
        return _config.write_config(plan)

    @hookimpl
    def bitlathe_check_runtimes(self, plan: Plan) -> list[Runtime]:
        return _config.check_runtimes(plan)

    @hookimpl
    def bitlathe_name_layer(self, layer: LayerSpec) -> str | None:
        # transformers merges experts only from the names that the source gives them.
        return layer.source_name

    @hookimpl
    def bitlathe_describe_tensors(
        self, shape: tuple[int, int], scheme: Scheme, limits: GridLimits, config: Mapping[str, Any]
    ) -> dict[str, TensorSpec]:
        rows, columns = shape
        groups = scheme.groups(columns)
        specs = {
            "weight_packed": TensorSpec((rows, math.ceil(columns * scheme.bits / 32)), torch.int32),
            "weight_scale": TensorSpec((rows, groups), limits.scale_dtype),
            "weight_shape": TensorSpec((2,), torch.int64),
        }
        if not scheme.symmetric:
            words = math.ceil(rows * scheme.bits / 32)
            specs["weight_zero_point"] = TensorSpec((words, groups), torch.int32)
        if _dialect.has_group_index(config):  # only ever read: current releases refuse it
            specs["weight_g_idx"] = TensorSpec((columns,), torch.int32)
        return specs

    @hookimpl
    def bitlathe_pack(self, weight: QuantizedWeight, limits: GridLimits) -> dict[str, Tensor]:
        bits = weight.scheme.bits
        tensors = {
            "weight_packed": pack_bits(weight.codes, bits),
            "weight_scale": weight.grid.scales.to(limits.scale_dtype),
            "weight_shape": torch.tensor(weight.codes.shape),
        }
        if not weight.scheme.symmetric:
            tensors["weight_zero_point"] = pack_bits(weight.grid.zeros.T, bits).T.contiguous()
        return tensors

    @hookimpl
    def bitlathe_unpack(
        self, tensors: Mapping[str, Tensor], shape: tuple[int, int], scheme: Scheme
    ) -> QuantizedWeight:
        scales = tensors["weight_scale"].float()
        if scheme.symmetric:
            zeros = torch.full_like(scales, scheme.midpoint, dtype=torch.uint8)
        else:
            zeros = unpack_bits(
                tensors["weight_zero_point"].T, scheme.bits, shape[0]
            ).T.contiguous()
        codes = unpack_bits(tensors["weight_packed"], scheme.bits, shape[1])
        return QuantizedWeight(codes, Grid(scales, zeros), scheme, tensors.get("weight_g_idx"))
