from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from bitlathe.contracts import (
    Dialect,
    Grid,
    Plan,
    QuantizedWeight,
    Reading,
    Recipe,
    Runtime,
    Scheme,
    TensorSpec,
    pack_bits,
    unpack_bits,
)
from bitlathe.hooks import hookimpl
from bitlathe.manifest import Options
from bitlathe_tiled import TILE_COLUMNS, TILE_ROWS

# The accelerator's input buffer holds this many values.
WIDEST_INPUT = 8192


class Config(Dialect):
    quant_method: str
    bits_by_layer: dict[str, int]


class Tiled:
    def __init__(self, options: Options) -> None:
        self.options = options

    @hookimpl
    def bitlathe_describe_tensors(
        self, shape: tuple[int, int], scheme: Scheme
    ) -> dict[str, TensorSpec]:
        tiles = shape[0] // TILE_ROWS, shape[1] // TILE_COLUMNS
        return {
            "tiles": TensorSpec(
                (*tiles, TILE_ROWS * TILE_COLUMNS * scheme.bits // 32), torch.int32
            ),
            "tile_scales": TensorSpec((*tiles, TILE_ROWS), torch.bfloat16),
        }

    @hookimpl
    def bitlathe_pack(self, weight: QuantizedWeight) -> dict[str, Tensor]:
        tiles = weight.codes.unflatten(1, (-1, TILE_COLUMNS)).unflatten(0, (-1, TILE_ROWS))
        scales = weight.grid.scales.unflatten(0, (-1, TILE_ROWS))
        return {
            "tiles": pack_bits(tiles.transpose(1, 2).flatten(2), weight.scheme.bits),
            "tile_scales": scales.transpose(1, 2).bfloat16(),
        }

    @hookimpl
    def bitlathe_unpack(
        self, tensors: Mapping[str, Tensor], shape: tuple[int, int], scheme: Scheme
    ) -> QuantizedWeight:
        tiles = unpack_bits(tensors["tiles"], scheme.bits, TILE_ROWS * TILE_COLUMNS)
        codes = tiles.unflatten(2, (TILE_ROWS, TILE_COLUMNS)).transpose(1, 2).reshape(shape)
        scales = tensors["tile_scales"].transpose(1, 2).flatten(0, 1).float()
        zeros = torch.full_like(scales, scheme.midpoint, dtype=torch.uint8)
        return QuantizedWeight(codes, Grid(scales, zeros), scheme)

    @hookimpl
    def bitlathe_write_config(self, plan: Plan) -> dict[str, Any]:
        bits = {spec.name: scheme.bits for spec, scheme in plan.quantized}
        return {"quant_method": "tiled", "bits_by_layer": bits}

    @hookimpl
    def bitlathe_read_config(self, document: Mapping[str, Any]) -> Reading | None:
        if document.get("quant_method") != "tiled":
            return None
        config = Config.parse(document, "in its tiled settings")
        rules = [
            {"pattern": k, "match": "name", "bits": v} for k, v in config.bits_by_layer.items()
        ]
        fields = {"format": "tiled", "group_size": TILE_COLUMNS, "quantize_unmatched": False}
        recipe = Recipe.parse(fields | {"rules": rules}, "in its tiled settings")
        return Reading(recipe, Dialect.settle([config]))

    @hookimpl
    def bitlathe_check_runtimes(self, plan: Plan) -> list[Runtime]:
        wide = [spec.name for spec, _ in plan.quantized if spec.shape[1] > WIDEST_INPUT]
        refusal = f"{wide[0]} has over {WIDEST_INPUT} inputs" if wide else None
        return [Runtime("the tile engine", refusal, "tile-engine {shell_folder}")]
