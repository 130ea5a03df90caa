from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from bitlathe import contracts
from bitlathe.contracts import Grid, Plan, QuantizedWeight, Reading, Recipe, Scheme, TensorSpec
from bitlathe.hooks import hookimpl
from bitlathe.manifest import Options
from bitlathe_codebook import AFFINE, NF4


class Codebook:
    def __init__(self, options: Options) -> None:
        self.options = options

    @hookimpl
    def bitlathe_write_config(self, plan: Plan) -> dict[str, Any]:
        layers = [spec.name for spec, _ in plan.quantized]
        return {"quant_method": "codebook", "scheme": asdict(plan.main_scheme), "layers": layers}

    @hookimpl
    def bitlathe_read_config(self, document: Mapping[str, Any]) -> Reading | None:
        if document.get("quant_method") != "codebook":
            return None
        rules = [{"pattern": name, "match": "name"} for name in document["layers"]]
        fields = {"format": "codebook", "rules": rules, "quantize_unmatched": False}
        return Reading(Recipe.parse(fields | document["scheme"], "in its codebook settings"))

    @hookimpl
    def bitlathe_describe_tensors(
        self, shape: tuple[int, int], scheme: Scheme
    ) -> dict[str, TensorSpec]:
        rows, columns = shape
        by_group = TensorSpec((rows, scheme.groups(columns)), torch.float16)
        specs = {"weight": TensorSpec((rows, columns // 8), torch.int32), "scales": by_group}
        return specs | {"offsets": by_group} if scheme.number_type == AFFINE.name else specs

    @hookimpl
    def bitlathe_find_packed(self, specs: Mapping[str, TensorSpec]) -> list[str]:
        # The codes are called `weight`, as a float layer's values are.
        return [name.removesuffix(".scales") for name in specs if name.endswith(".scales")]

    @hookimpl
    def bitlathe_pack(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        grid = weight.grid
        tensors = {"weight": contracts.pack_bits(weight.codes, 4), "scales": grid.scales.half()}
        return tensors if grid.offsets is None else tensors | {"offsets": grid.offsets.half()}

    @hookimpl
    def bitlathe_unpack(
        self, tensors: Mapping[str, Tensor], shape: tuple[int, int], scheme: Scheme
    ) -> QuantizedWeight:
        scales = tensors["scales"].float()
        zeros = torch.zeros_like(scales, dtype=torch.uint8)
        if scheme.number_type == NF4.name:
            grid = Grid(scales, zeros, levels=torch.tensor(NF4.levels))
        else:
            grid = Grid(scales, zeros, offsets=tensors["offsets"].float())
        return QuantizedWeight(contracts.unpack_bits(tensors["weight"], 4, shape[1]), grid, scheme)
