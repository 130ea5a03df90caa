"""The sections of a compressed-tensors config, which llm-compressor's modifiers also have."""

import re
from collections.abc import Collection
from dataclasses import replace
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field

from bitlathe.contracts import Dialect, Scheme
from bitlathe.errors import RecipeError
from bitlathe.manifest import Activations
from bitlathe_compressed_tensors._arguments import (
    Inputs,
    Weights,
    activation_arguments,
    weight_arguments,
)
from bitlathe_compressed_tensors._rotations import TransformConfig
from bitlathe_compressed_tensors._targets import Names
from bitlathe_compressed_tensors._types import PRESETS

_FORMATS = {
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
    *("mixed-precision", "dense"),
}
_INTEGER_PRESET = re.compile(r"W(?P<bits>[2-8])A(?P<input_bits>4|8|16)(?P<asym>_ASYM)?")

OptionalInputs = Annotated[Inputs | None, BeforeValidator(lambda section: section or None)]


class Group(Dialect):
    targets: Names = Field(default_factory=lambda: ["Linear"])
    weights: Weights | None = None
    input_activations: OptionalInputs = None
    format: str = "pack-quantized"

    unsupported: ClassVar = {"output_activations": "quantized outputs"}

    def refusals(self) -> list[str]:
        found = super().refusals() + _format_refusals(self.format)
        if self.input_activations and not self.weights:
            found.append("quantized attention, or inputs without weights (input_activations)")
        return found

    def scheme(self) -> Scheme | None:
        inputs = self.input_activations.activations() if self.input_activations else None
        return self.weights.scheme(inputs) if self.weights else None


def _format_refusals(name: str) -> list[str]:
    return [] if name.lower() in _FORMATS else [f"the format {name}"]


class Config(Dialect):
    """A checkpoint's `quantization_config`, and the part of a modifier that is the same."""

    config_groups: dict[str, Group | list[str]] = Field(default_factory=dict)
    ignore: Names = Field(default_factory=list)
    kv_cache_scheme: OptionalInputs = None
    transform_config: TransformConfig | None = None
    quant_method: str = "compressed-tensors"
    format: str = "pack-quantized"

    inert: ClassVar[Collection[str]] = {
        "version",
        "quantization_status",
        "global_compression_ratio",
    }
    unsupported: ClassVar = {
        "moe_sparsity_config": "sparsity",
        "sparsity_config": "sparsity",
    }

    def groups(self) -> list[Group]:
        listed = self.config_groups.items()
        return [preset(name, group) if isinstance(group, list) else group for name, group in listed]

    def refusals(self) -> list[str]:
        transforms = self.transform_config.refusals() if self.transform_config else []
        return super().refusals() + _format_refusals(self.format) + transforms

    def algorithm(self) -> tuple[str | None, dict[str, Any]]:
        """A checkpoint's config does not say what made it."""
        return None, {}

    def order(self, weights: Weights) -> str:
        return weights.actorder or "none"


def preset(name: str, targets: list[str]) -> Group:
    key = name.strip().upper()
    if key == "UNQUANTIZED":
        return Group(targets=targets)
    scheme = _preset_scheme(key)
    if scheme is None:
        raise RecipeError(
            f"the scheme {name} is no integer one such as W4A16, nor any of {', '.join(PRESETS)}."
        )
    inputs = scheme.inputs and activation_arguments(scheme.inputs)
    fields = {"targets": targets, "weights": weight_arguments(scheme), "input_activations": inputs}
    return Group.parse(fields, f"in {name}")


def _preset_scheme(name: str) -> Scheme | None:
    if own := PRESETS.get("W8A8" if name == "INT8" else name):
        assert own.group_size
        return Scheme(own.bits, own.group_size, True, own.number_type, own.inputs)
    if name == "MXFP4XFP8":
        weights = _preset_scheme("MXFP4A16")
        return weights and replace(weights, inputs=PRESETS["FP8_BLOCK"].inputs)
    if not (parts := _INTEGER_PRESET.fullmatch(name)):
        return None
    input_bits = int(parts["input_bits"])
    inputs = Activations(bits=input_bits) if input_bits < 16 else None
    return Scheme(int(parts["bits"]), 128, not parts["asym"], inputs=inputs)
