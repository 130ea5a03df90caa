"""The format's number types and named schemes, as data."""

from dataclasses import dataclass, replace

from bitlathe.manifest import ALL_ROWS, INTEGERS, WHOLE_ROW, Activations, NumberType, Preset


@dataclass(frozen=True)
class SmallFloat:
    """A float of a few bits: a sign, then an exponent, then a mantissa."""

    bits: int
    mantissa_bits: int
    smallest_normal: float
    largest: float

    @property
    def magnitudes(self) -> tuple[float, ...]:
        """Ascending from zero, as the bit patterns below the sign do."""
        found = [0.0]
        gap = self.smallest_normal / 2**self.mantissa_bits
        while found[-1] < self.largest:
            if found[-1] >= gap * 2 ** (self.mantissa_bits + 1):
                gap *= 2
            found.append(found[-1] + gap)
        return tuple(found)

    @property
    def levels(self) -> tuple[float, ...]:
        zero, *positive = self.magnitudes
        return (*(-value for value in reversed(positive)), zero, *positive)


E2M1 = SmallFloat(bits=4, mantissa_bits=1, smallest_normal=1.0, largest=6.0)
E4M3 = SmallFloat(bits=8, mantissa_bits=3, smallest_normal=2.0**-6, largest=448.0)
E8M0_BIAS = 127
# E8M0 reaches 2^-127, where a weight divided by its scale could overflow.
_POWERS_OF_TWO = tuple(2.0**exponent for exponent in range(-60, 61))
BLOCK_HEIGHTS = (128, 64, 32)


def block_type(base: str, rows: int) -> str:
    return f"{base}_block" if rows == BLOCK_HEIGHTS[0] else f"{base}_block{rows}"


_FP8 = NumberType(name="fp8", levels=E4M3.levels, group_sizes=(WHOLE_ROW,))
# Servers keep one scale for a fused set, and would round its members again to the largest.
_PER_TENSOR = {"rows_per_scale": ALL_ROWS, "shared_by_fused": True, "group_sizes": (WHOLE_ROW,)}
_MX = {"scale_levels": _POWERS_OF_TWO, "group_sizes": (32,)}
# vLLM's W4AFP8 kernel rounds a row's scales to E4M3, and leaves room there for codes up to 8.
FP8_SCALED = NumberType(
    name="int_fp8_scales",
    bits=(4,),
    scale_levels=tuple(level for level in E4M3.magnitudes if level <= E4M3.largest / 8),
    outer_block=(1, WHOLE_ROW),
    outer_is_implied=True,
)
NUMBER_TYPES = {
    kind.name: kind
    for kind in (
        INTEGERS,
        _FP8,
        replace(_FP8, name="fp8_tensor", **_PER_TENSOR),  # type: ignore[arg-type]
        replace(_FP8, name="fp8_group", group_sizes=None),
        *(
            replace(_FP8, name=block_type("fp8", rows), rows_per_scale=rows, group_sizes=None)
            for rows in BLOCK_HEIGHTS
        ),
        replace(INTEGERS, name="int_tensor", **_PER_TENSOR),  # type: ignore[arg-type]
        replace(INTEGERS, name="int_block", rows_per_scale=BLOCK_HEIGHTS[0]),
        FP8_SCALED,
        NumberType(name="mxfp8", levels=E4M3.levels, **_MX),  # type: ignore[arg-type]
        NumberType(name="mxfp4", levels=E2M1.levels, **_MX),  # type: ignore[arg-type]
        NumberType(
            name="nvfp4",
            levels=E2M1.levels,
            scale_levels=E4M3.magnitudes,
            outer_block=(ALL_ROWS, WHOLE_ROW),
            outer_divides=True,
            shared_by_fused=True,
            group_sizes=(16,),
        ),
    )
}


def small_float(number_type: str) -> SmallFloat | None:
    """What the codes of a type of weights or activations are, unless they are integers."""
    if number_type.startswith(INTEGERS.name):
        return None
    return E2M1 if number_type.endswith("fp4") else E4M3


def is_mx(number_type: str) -> bool:
    return number_type.startswith("mx")


def _in_groups(number_type: str, bits: int, size: int, static: bool = False) -> Activations:
    return Activations(
        bits=bits, number_type=number_type, per="group", group_size=size, static=static
    )


def _preset(number_type: str, bits: int, size: int, inputs: Activations | None = None) -> Preset:
    return Preset(number_type=number_type, bits=bits, group_size=size, inputs=inputs)


_INT8_TOKENS = Activations(bits=8)
_FP8_TOKENS = Activations(bits=8, number_type="fp8")
_FP8_STATIC = Activations(bits=8, number_type="fp8", per="tensor", static=True)
PRESETS = {
    "FP8": _preset("fp8_tensor", 8, WHOLE_ROW, _FP8_STATIC),
    "FP8_STATIC": _preset("fp8", 8, WHOLE_ROW, _FP8_STATIC),
    "FP8_DYNAMIC": _preset("fp8", 8, WHOLE_ROW, _FP8_TOKENS),
    "FP8_BLOCK": _preset("fp8_block", 8, 128, _in_groups("fp8", 8, 128)),
    "FP8A16": _preset("fp8", 8, WHOLE_ROW),
    "W8A8": _preset("int", 8, WHOLE_ROW, _INT8_TOKENS),
    "W4A8": _preset("int", 4, 128, _INT8_TOKENS),
    "W4AFP8": _preset("int", 4, 128, _FP8_TOKENS),
    "NVFP4": _preset("nvfp4", 4, 16, _in_groups("nvfp4", 4, 16, static=True)),
    "NVFP4A16": _preset("nvfp4", 4, 16),
    "MXFP4": _preset("mxfp4", 4, 32, _in_groups("mxfp4", 4, 32)),
    "MXFP4A16": _preset("mxfp4", 4, 32),
    "MXFP8": _preset("mxfp8", 8, 32, _in_groups("mxfp8", 8, 32)),
    "MXFP8A16": _preset("mxfp8", 8, 32),
}
_SMOOTHED = ("W8A8", "NVFP4")
_WIDER = {"NVFP4": "FP8_DYNAMIC", "NVFP4A16": "FP8A16", "MXFP4": "MXFP8", "MXFP4A16": "MXFP8A16"}
PRESETS |= {name: replace(PRESETS[name], steps=("smoothquant",)) for name in _SMOOTHED}
PRESETS |= {name: replace(PRESETS[name], alternatives=(wider,)) for name, wider in _WIDER.items()}
KV_CACHES = {"fp8": _FP8_STATIC, "fp8_per_head": replace(_FP8_STATIC, per="head")}
