"""The format's `QuantizationArgs`, which spell out weights or activations, to and from schemes."""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from bitlathe.contracts import Dialect, Scheme
from bitlathe.manifest import ALL_ROWS, INTEGERS, WHOLE_ROW, Activations
from bitlathe_compressed_tensors._types import NUMBER_TYPES, block_type, is_mx, small_float

ORDERS = {"group": "dynamic", "dynamic": "dynamic", "weight": "static", "static": "static"}
ORDERS |= {"true": "dynamic", "false": "none", "none": "none"}
OBSERVERS = {
    **dict.fromkeys(("minmax", "memoryless", "memoryless_minmax", "static_minmax"), "minmax"),
    **dict.fromkeys(("mse", "memoryless_mse", "imatrix_mse"), "mse"),
    **dict.fromkeys(("nvfp4_expanded_mse", "nvfp4_expanded_imatrix", "fouroversix"), "mse"),
}
_SCALE_DTYPES = {"nvfp4": "float8_e4m3fn", "mxfp4": "uint8", "mxfp8": "uint8"}

Order = Annotated[
    Literal["none", "static", "dynamic"] | None,
    BeforeValidator(
        lambda value: value if value is None else ORDERS.get(str(value).lower(), value)
    ),
]
Block = Annotated[
    tuple[int, int] | None,
    BeforeValidator(lambda value: value.split("x") if isinstance(value, str) else value or None),
]


class _Unsupported(Exception):
    """Says what a section asks for."""


class Arguments(Dialect):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    group_size: int | None = None
    strategy: str | None = None
    block_structure: Block = None
    dynamic: bool | str = False
    scale_dtype: str | None = None
    zp_dtype: str = "int8"
    actorder: Order = None
    observer: str | None = None
    observer_kwargs: dict[str, Any] = Field(default_factory=dict)

    unsupported: ClassVar = {"sub_block_structure": "scales within blocks"}

    @property
    def layout(self) -> str:
        inferred = {None: "tensor", WHOLE_ROW: "channel"}.get(self.group_size, "group")
        return (self.strategy or inferred).lower()

    @property
    def timing(self) -> str:
        """`true`, `false`, or `local` for dynamic groups under a static scale."""
        return str(self.dynamic).strip().lower()

    def _refusals(self, read: Callable[[], object]) -> list[str]:
        found = super().refusals()
        if (self.observer or "minmax").lower() not in OBSERVERS:
            found.append(f"the observer {self.observer}")
        if not self.symmetric and not self.zp_dtype.lower().endswith("int8"):
            found.append(f"zero points of type {self.zp_dtype} (zp_dtype)")
        try:
            read()
        except _Unsupported as error:
            found.append(str(error))
        return found

    def _element(self) -> str:
        """`int`, `fp8`, or a type whose scales have a type of their own."""
        is_grouped = self.layout in ("group", "tensor_group")
        if is_grouped != ((self.group_size or WHOLE_ROW) > 0):
            raise _Unsupported(f"strategy {self.layout} with group_size {self.group_size}")
        scale_dtype = self.scale_dtype and self.scale_dtype.lower().removeprefix("torch.")
        match self.type.lower(), self.num_bits, self.layout, self.group_size:
            case "int", _, _, _:
                element = INTEGERS.name
            case "float", 4, "tensor_group", 16:
                element = "nvfp4"
            case "float", 4, "group", 32:
                element = "mxfp4"
            case "float", 8, "group", 32 if scale_dtype == "uint8":
                element = "mxfp8"
            case "float", 8, _, _:
                element = "fp8"
            case _:
                raise _Unsupported(
                    f"{self.num_bits}-bit numbers of type {self.type} with strategy {self.layout}"
                )
        if scale_dtype and scale_dtype != _SCALE_DTYPES.get(element):
            raise _Unsupported(f"{element} with scales of type {scale_dtype} (scale_dtype)")
        if element != INTEGERS.name and not self.symmetric:
            raise _Unsupported("floats with zero points (symmetric)")
        return element


class Weights(Arguments):
    def refusals(self) -> list[str]:
        return self._refusals(self.scheme)

    def scheme(self, inputs: Activations | None = None) -> Scheme:
        if self.timing != "false":
            raise _Unsupported("weights' scales computed at inference (dynamic)")
        element, size = self._element(), self.group_size or WHOLE_ROW
        name, asked = f"{element}_{self.layout}", f"scales by {self.layout} (strategy)"
        if (self.layout == "block") != bool(self.block_structure):
            raise _Unsupported(
                f"strategy {self.layout} with block_structure {self.block_structure}"
            )
        if self.block_structure:
            rows, size = self.block_structure
            name, asked = block_type(element, rows), f"{element} blocks of {rows} rows"
        elif element in _SCALE_DTYPES or name in ("int_channel", "int_group", "fp8_channel"):
            name = element
        if name not in NUMBER_TYPES:
            raise _Unsupported(asked)
        return Scheme(self.num_bits, size, self.symmetric, name, inputs)


class Inputs(Arguments):
    """Those of a layer, or of the KV cache."""

    def refusals(self) -> list[str]:
        return self._refusals(self.activations)

    def activations(self) -> Activations:
        element = self._element()
        extents: dict[tuple[str, str], Any] = {
            ("tensor", "false"): "tensor",
            ("attn_head", "false"): "head",
            ("tensor", "true"): "tensor",
            ("token", "true"): "token",
            ("group", "true"): "group",
        }
        if element == "nvfp4":
            extents = {("tensor_group", "local"): "group"}
        if (self.layout, self.timing) not in extents:
            raise _Unsupported(f"activations by {self.layout} with dynamic {self.timing}")
        if not 2 <= self.num_bits <= 8:
            raise _Unsupported(f"activations of {self.num_bits} bits")
        per = extents[self.layout, self.timing]
        return Activations(
            bits=self.num_bits,
            number_type=element,
            per=per,
            group_size=self.group_size if per == "group" else None,
            symmetric=self.symmetric,
            static=self.timing != "true",
        )


def weight_arguments(scheme: Scheme) -> dict[str, Any]:
    rows = NUMBER_TYPES[scheme.number_type].rows_per_scale
    if rows == ALL_ROWS:
        return _arguments(scheme, "tensor")
    if rows > 1:
        return _arguments(scheme, "block") | {"block_structure": [rows, scheme.group_size]}
    if scheme.group_size == WHOLE_ROW:
        return _arguments(scheme, "channel")
    return _arguments(scheme, "group", scheme.group_size)


def activation_arguments(scheme: Activations) -> dict[str, Any]:
    strategy = "attn_head" if scheme.per == "head" else scheme.per
    dynamic = "local" if scheme.static and scheme.per == "group" else not scheme.static
    return _arguments(scheme, strategy, scheme.group_size) | {"dynamic": dynamic}


def is_declarable(scheme: Activations) -> bool:
    section = Inputs.parse(activation_arguments(scheme), "The activations")
    return not section.refusals() and section.activations() == scheme


def _arguments(
    scheme: Scheme | Activations, strategy: str, group_size: int | None = None
) -> dict[str, Any]:
    name = scheme.number_type
    arguments = {
        "num_bits": scheme.bits,
        "type": "float" if small_float(name) else "int",
        "symmetric": scheme.symmetric,
        "strategy": "tensor_group" if name == "nvfp4" else strategy,
        "group_size": group_size,
    }
    if name == "nvfp4" or is_mx(name):
        arguments["scale_dtype"] = f"torch.{_SCALE_DTYPES.get(name)}"
    return arguments
