from statistics import NormalDist

from bitlathe.manifest import Capabilities, NumberType, PackerManifest


def normal_float_levels() -> tuple[float, ...]:
    """NF4 (Dettmers et al., 2023): quantiles of a normal distribution, 7 below 0 and 8 above."""
    outermost, quantile = 1 - (1 / 32 + 1 / 30) / 2, NormalDist().inv_cdf

    def side(count: int) -> list[float]:
        shares = (0.5 + (outermost - 0.5) * n / count for n in range(1, count + 1))
        return [quantile(share) / quantile(outermost) for share in shares]

    return (*(-level for level in reversed(side(7))), 0.0, *side(8))


NF4 = NumberType(name="nf4", levels=normal_float_levels())
AFFINE = NumberType(name="affine", offsets=True)

MANIFEST = PackerManifest(
    api_version=1,
    summary="Codes that index the NF4 table, or integers with float offsets.",
    implementation="bitlathe_codebook.packer:Codebook",
    quant_method="codebook",
    capabilities=Capabilities(
        bits=(4,), group_sizes=(32, 64), mixed_schemes=False, number_types=(NF4, AFFINE)
    ),
)
