from pydantic import Field

from bitlathe.manifest import AlgorithmManifest, Options


class HqqOptions(Options):
    hqq_rounds: int = Field(20, ge=0, description="Rounds of the solver.")
    hqq_norm: float = Field(0.7, gt=0, le=1, description="The p of the error's p-norm.")


MANIFEST = AlgorithmManifest(
    api_version=1,
    summary="Half-quadratic quantization: tunes each group's offset. Needs no data.",
    implementation="bitlathe_hqq.algorithm:Hqq",
    options=HqqOptions,
    calibration="none",
    features=frozenset({"offsets"}),
)
