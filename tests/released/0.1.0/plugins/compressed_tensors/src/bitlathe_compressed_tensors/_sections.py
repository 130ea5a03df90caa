"""The sections that compressed-tensors configs and llm-compressor recipes are made of."""

import re
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from bitlathe.contracts import Dialect
from bitlathe.errors import RecipeError

ORDERS = {"group": "dynamic", "dynamic": "dynamic", "weight": "static", "static": "static"}
ORDERS |= {"true": "dynamic", "false": "none", "none": "none"}
OBSERVERS = {
    **dict.fromkeys(("minmax", "memoryless_minmax", "static_minmax"), "minmax"),
    **dict.fromkeys(("mse", "memoryless_mse", "imatrix_mse"), "mse"),
}

Names = Annotated[list[str], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]
Order = Annotated[
    Literal["none", "static", "dynamic"] | None,
    BeforeValidator(
        lambda value: value if value is None else ORDERS.get(str(value).lower(), value)
    ),
]


class Weights(Dialect):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    group_size: int | None = None
    strategy: str | None = None
    actorder: Order = None
    observer: str | None = None
    observer_kwargs: dict[str, float] = Field(default_factory=dict)
    zp_dtype: str = "int8"
    dynamic: bool | str = False

    unsupported: ClassVar = {
        "block_structure": "two-dimensional blocks",
        "scale_dtype": "a scale type other than the model's",
    }

    @property
    def layout(self) -> str:
        inferred = {None: "tensor", -1: "channel"}.get(self.group_size, "group")
        return (self.strategy or inferred).lower()

    def refusals(self) -> list[str]:
        found = super().refusals()
        if self.type.lower() != "int":
            found.append(f"float types (type: {self.type})")
        if self.layout not in ("group", "channel"):
            found.append(f"scales by {self.layout} (strategy)")
        elif (self.layout == "group") != ((self.group_size or -1) > 0):
            found.append(f"strategy {self.layout} with group_size {self.group_size}")
        if str(self.dynamic).lower() != "false":
            found.append("scales computed at inference (dynamic)")
        if (self.observer or "minmax").lower() not in OBSERVERS:
            found.append(f"the observer {self.observer}")
        if not self.symmetric and not self.zp_dtype.lower().endswith("int8"):
            found.append(f"zero points of type {self.zp_dtype} (zp_dtype)")
        return found


class Group(Dialect):
    targets: Names
    weights: Weights | None = None
    format: str = "pack-quantized"

    unsupported: ClassVar = {
        "input_activations": "quantized activations",
        "output_activations": "quantized activations",
    }

    def refusals(self) -> list[str]:
        found = super().refusals()
        if self.format.lower() != "pack-quantized":
            found.append(f"the format {self.format}")
        if "Embedding" in self.targets:
            found.append("quantized embeddings (targets)")
        return found


class Config(Dialect):
    """A checkpoint's `quantization_config`, and the part of a modifier that is the same."""

    config_groups: dict[str, Group | list[str]] = Field(default_factory=dict)
    ignore: Names = Field(default_factory=list)
    quant_method: str = "compressed-tensors"
    format: str = "pack-quantized"

    inert: ClassVar = {"version", "quantization_status", "global_compression_ratio"}
    unsupported: ClassVar = {
        "kv_cache_scheme": "a quantized KV cache",
        "transform_config": "a transform",
        "sparsity_config": "sparsity",
    }

    def groups(self) -> list[Group]:
        listed = self.config_groups.items()
        return [preset(name, group) if isinstance(group, list) else group for name, group in listed]

    def refusals(self) -> list[str]:
        packed = self.format.lower() in ("pack-quantized", "mixed-precision")
        return super().refusals() + ([] if packed else [f"the format {self.format}"])


class Modifier(Config):
    targets: Names = Field(default_factory=lambda: ["Linear"])
    scheme: str | dict[str, Names] | None = None

    inert: ClassVar = {
        "sequential_targets",
        "sequential_update",
        "offload_hessians",
        "index",
        "group",
    }

    def groups(self) -> list[Group]:
        if self.scheme and self.config_groups:
            raise RecipeError("it gives both scheme and config_groups; keep one.")
        if isinstance(self.scheme, str):
            return [preset(self.scheme, self.targets)]
        return [preset(*entry) for entry in (self.scheme or {}).items()] or super().groups()

    def algorithm(self) -> tuple[str | None, dict[str, Any]]:
        return "rtn", {}


class GptqModifier(Modifier):
    block_size: int = 128
    dampening_frac: float = 0.01
    actorder: Order = "static"

    def algorithm(self) -> tuple[str | None, dict[str, Any]]:
        # llm-compressor takes all of a block's Hessians from one pass through the float block.
        options = {"block_size": self.block_size, "damp": self.dampening_frac}
        return "gptq", options | {"true_sequential": False}


class AutoRoundModifier(Modifier):
    iters: int = 200
    lr: float | None = None

    def algorithm(self) -> tuple[str | None, dict[str, Any]]:
        return "autoround", {"iters": self.iters, "lr": self.lr}


MODIFIERS: dict[str, type[Modifier]] = {
    "quantizationmodifier": Modifier,
    "gptqmodifier": GptqModifier,
    "autoroundmodifier": AutoRoundModifier,
}


def preset(name: str, targets: list[str]) -> Group:
    if name.upper() == "UNQUANTIZED":
        return Group(targets=targets)
    found = re.fullmatch(r"W([2-8])A16(_ASYM)?", name.strip().upper())
    if not found:
        raise RecipeError(
            f"the scheme {name} is not weight-only and integer, as W4A16 and W8A16 are: bitlathe "
            "does not do float types or quantized activations."
        )
    weights = Weights(num_bits=int(found[1]), symmetric=not found[2], group_size=128)
    return Group(targets=targets, weights=weights)
