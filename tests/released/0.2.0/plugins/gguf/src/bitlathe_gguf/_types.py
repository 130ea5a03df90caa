"""llama.cpp's block types as number types, and the names of its mixes. Nothing imports torch."""

from dataclasses import dataclass

from bitlathe.manifest import FLOAT_BITS, INTEGERS, NumberType, Preset

SUPER_BLOCK = 256
_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


@dataclass(frozen=True)
class BlockType:
    kind: NumberType
    bits: int
    group_size: int

    @property
    def weights(self) -> int:
        """How many a block holds."""
        return SUPER_BLOCK if self.kind.outer_block else self.group_size


def _block_type(
    name: str,
    bits: int,
    group_size: int,
    scale_bits: int | None = None,
    offsets: bool = False,
    levels: tuple[int, ...] | None = None,
) -> BlockType:
    """With `scale_bits`, a group's scale is a small integer times one float for 256 weights."""
    scale_levels = offset_levels = None
    if scale_bits and offsets:
        scale_levels = tuple(range(2**scale_bits))
        offset_levels = tuple(range(1 - 2**scale_bits, 1))
    elif scale_bits:
        scale_levels = tuple(range(-(2 ** (scale_bits - 1)), 2 ** (scale_bits - 1)))
    kind = NumberType(
        name=name,
        levels=levels,
        offsets=offsets,
        scale_levels=scale_levels,
        offset_levels=offset_levels,
        outer_block=(1, SUPER_BLOCK) if scale_bits else None,
        bits=(bits,),
        group_sizes=(group_size,),
    )
    return BlockType(kind, bits, group_size)


BLOCK_TYPES = {
    "Q4_0": BlockType(INTEGERS, 4, 32),
    "Q5_0": BlockType(INTEGERS, 5, 32),
    "Q8_0": BlockType(INTEGERS, 8, 32),
    "Q4_1": _block_type("q4_1", 4, 32, offsets=True),
    "Q5_1": _block_type("q5_1", 5, 32, offsets=True),
    "Q2_K": _block_type("q2_k", 2, 16, scale_bits=4, offsets=True),
    "Q3_K": _block_type("q3_k", 3, 16, scale_bits=6),
    "Q4_K": _block_type("q4_k", 4, 32, scale_bits=6, offsets=True),
    "Q5_K": _block_type("q5_k", 5, 32, scale_bits=6, offsets=True),
    "Q6_K": _block_type("q6_k", 6, 16, scale_bits=8),
    "IQ4_NL": _block_type("iq4_nl", 4, 32, levels=_IQ4_LEVELS),
    "IQ4_XS": _block_type("iq4_xs", 4, 32, scale_bits=6, levels=_IQ4_LEVELS),
}
NUMBER_TYPES = tuple(dict.fromkeys(block.kind for block in BLOCK_TYPES.values()))
FLOAT_MIXES = ("F16", "BF16")
MIXES = {
    **{name: name for name in BLOCK_TYPES if name not in ("Q3_K", "Q4_K", "Q5_K")},
    **dict.fromkeys(("Q3_K_S", "Q3_K_M", "Q3_K_L"), "Q3_K"),
    **dict.fromkeys(("Q4_K_S", "Q4_K_M"), "Q4_K"),
    **dict.fromkeys(("Q5_K_S", "Q5_K_M"), "Q5_K"),
    **{name: name for name in FLOAT_MIXES},
}
"""The type that most layers of each have."""


def mix_of(name: str) -> str:
    """As for llama-quantize, Q4_K is short for Q4_K_M."""
    return name if name in MIXES else f"{name}_M"


def _preset(mix: str) -> Preset:
    if mix in FLOAT_MIXES:
        return Preset(bits=FLOAT_BITS, mix=mix)
    block = BLOCK_TYPES[MIXES[mix]]
    return Preset(
        bits=block.bits,
        group_size=block.group_size,
        symmetric=not block.kind.offsets,
        number_type=block.kind.name,
        mix=mix,
    )


PRESETS = {name: _preset(mix_of(name)) for name in (*MIXES, *BLOCK_TYPES)}
