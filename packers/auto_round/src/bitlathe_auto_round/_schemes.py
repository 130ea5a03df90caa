"""The keys that give a scheme, for the whole model or for one layer."""

import re
from typing import Any, ClassVar, Self

from bitlathe.contracts import Dialect
from bitlathe.manifest import INTEGERS, WHOLE_ROW, Activations

_PER_TENSOR = 0
_FAMILIES = {
    "int": r"int(_a?sym)?",
    "fp": r"(block_)?fp8?(_sym)?",
    "nvfp": r"nv_?fp4?(_with_static_gs)?",
    "mxfp": r"mx_?fp[48]?(_rceil)?",
}
# Each type of float, with the group size that it must have.
_FLOATS = {"fp8": None, "nvfp4": 16, "mxfp4": 32, "mxfp8": 32}


class SchemeSection(Dialect):
    bits: int | None = None
    group_size: int | tuple[int, int] | None = None
    sym: bool | None = None
    data_type: str = "int"
    act_bits: int = 16
    act_group_size: int | None = None
    act_sym: bool | None = None
    act_dynamic: bool = True
    act_data_type: str | None = None

    inert: ClassVar = {"scale_dtype"}
    unsupported: ClassVar = {
        "super_bits": "quantized scales",
        "super_group_size": "quantized scales",
        "transform_config": "a transform",
        "rotation_config": "a transform",
        "hadamard_config": "a transform",
        "static_attention_dtype": "quantized attention",
    }

    @property
    def is_float(self) -> bool:
        return (self.bits or 0) >= 16

    @property
    def is_plain(self) -> bool:
        """Whether it asks for no more than integer weights in groups."""
        return self.is_float or (self.number_type() == INTEGERS.name and self.act_bits >= 16)

    @property
    def columns(self) -> int | None:
        """Those that share a scale."""
        if isinstance(self.group_size, tuple):
            return self.group_size[1]
        if self.group_size is None:
            return _FLOATS.get(self.number_type() or "")
        return WHOLE_ROW if self.group_size == _PER_TENSOR else self.group_size

    def under(self, whole: "SchemeSection") -> Self:
        inherited = SchemeSection.model_fields.keys() - self.model_fields_set
        return self.model_copy(update={name: getattr(whole, name) for name in inherited})

    def refusals(self) -> list[str]:
        found = super().refusals()
        if not self.is_float and self.number_type() is None:
            found.append(f"weights in {self.data_type} at {self.bits} bits (data_type)")
        if not self.is_float and self.act_bits < 16 and self.inputs() is None:
            kind = self.act_data_type or self.data_type
            found.append(f"activations in {kind} at {self.act_bits} bits (act_data_type)")
        return found

    def scheme_fields(self, is_plain: bool) -> dict[str, Any]:
        """A config of plain integers names no type, so that release 0.1.0's runs of it resume."""
        fields = {"bits": self.bits, "group_size": self.columns, "symmetric": self.sym}
        kinds = {"number_type": self.number_type(), "inputs": self.inputs() or "float"}
        return fields if is_plain else fields | kinds

    def number_type(self) -> str | None:
        element = _element(self.data_type, self.bits)
        if element not in (INTEGERS.name, "fp8"):
            return element
        if isinstance(self.group_size, tuple):
            rows = self.group_size[0]
            return f"{element}_block" if rows == 128 else f"{element}_block{rows}"
        if self.group_size == _PER_TENSOR:
            return f"{element}_tensor"
        return "fp8_group" if element == "fp8" and self.group_size != WHOLE_ROW else element

    def inputs(self) -> Activations | None:
        element = _element(self.act_data_type or self.data_type, self.act_bits)
        if self.act_bits >= 16 or element is None:
            return None
        size = self.columns if self.act_group_size is None else self.act_group_size
        size = 128 if size is None else size
        static = element == "nvfp4" or not self.act_dynamic
        # A static range is the whole tensor's, whatever the group size says.
        is_whole = size == _PER_TENSOR or (static and element != "nvfp4")
        per: Any = "tensor" if is_whole else "token" if size == WHOLE_ROW else "group"
        symmetric = self.sym if self.act_sym is None else self.act_sym
        return Activations(
            bits=self.act_bits,
            number_type=element,
            per=per,
            group_size=size if per == "group" else None,
            symmetric=symmetric is not False,
            static=static,
        )


def _element(data_type: str, bits: int | None) -> str | None:
    name = data_type.strip().lower()
    family = next((key for key, pattern in _FAMILIES.items() if re.fullmatch(pattern, name)), None)
    if family == INTEGERS.name:
        return family
    return f"{family}{bits}" if f"{family}{bits}" in _FLOATS else None
