"""A format with a number type of every shape that real formats have."""

from bitlathe.manifest import (
    ALL_ROWS,
    INTEGERS,
    WHOLE_ROW,
    Capabilities,
    NumberType,
    PackerManifest,
)


def signed(magnitudes):
    return (*(-m for m in reversed(magnitudes) if m), *magnitudes)


E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
E4M3 = tuple((n % 8 + 8 * (n >= 8)) * 2.0 ** (max(n // 8, 1) - 10) for n in range(127))
UNEVEN = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
WHOLE_LAYER = (ALL_ROWS, WHOLE_ROW)
TYPES = [
    NumberType(name="table", levels=tuple(map(float, UNEVEN))),
    NumberType(name="affine", offsets=True, bits=(3,)),
    NumberType(name="fp8_block", levels=signed(E4M3), rows_per_scale=24),
    NumberType(
        name="fp8_tensor",
        levels=signed(E4M3),
        rows_per_scale=ALL_ROWS,
        shared_by_fused=True,
        group_sizes=(WHOLE_ROW,),
    ),
    NumberType(
        name="nvfp4",
        levels=signed(E2M1),
        scale_levels=E4M3,
        outer_block=WHOLE_LAYER,
        shared_by_fused=True,
        group_sizes=(16,),
    ),
    NumberType(
        name="mxfp4", levels=signed(E2M1), scale_levels=tuple(2.0**n for n in range(-126, 127))
    ),
    NumberType(
        name="q4_k",
        offsets=True,
        scale_levels=tuple(map(float, range(64))),
        offset_levels=tuple(map(float, range(-63, 1))),
        outer_block=(1, 64),
        bits=(4,),
    ),
    NumberType(
        name="q3_k",
        scale_levels=tuple(map(float, range(-32, 32))),
        outer_block=(1, 64),
        bits=(3,),
        group_sizes=(16,),
    ),
]

MANIFEST = PackerManifest(
    api_version=1,
    summary="A test.",
    implementation="bitlathe_everything.packer:Everything",
    quant_method="everything",
    capabilities=Capabilities(bits=(4,), group_sizes=(32,), number_types=(INTEGERS, *TYPES)),
)
