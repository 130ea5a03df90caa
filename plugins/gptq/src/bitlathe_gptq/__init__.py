from typing import Literal

from pydantic import Field

from bitlathe.manifest import GRID_FEATURES, AlgorithmManifest, Options


class GptqOptions(Options):
    actorder: Literal["none", "static", "dynamic"] = Field(
        "static",
        description="Round the columns with the largest inputs first. dynamic also regroups them.",
    )
    damp: float = Field(
        0.01, ge=0, le=100, description="As a share of the Hessian's mean diagonal."
    )
    block_size: int = Field(128, ge=1, le=1024, description="Columns between matrix products.")
    true_sequential: bool = Field(
        True, description="Let each stage of a block see the earlier ones quantized."
    )


MANIFEST = AlgorithmManifest(
    api_version=1,
    summary="GPTQ: rounds column by column, and makes up for each error in the columns left.",
    implementation="bitlathe_gptq._algorithm:Gptq",
    options=GptqOptions,
    calibration="inputs",
    observer="mse",
    regroups=lambda options: options.actorder == "dynamic",
    features=GRID_FEATURES,
)
