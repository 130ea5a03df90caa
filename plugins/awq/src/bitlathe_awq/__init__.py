from typing import Literal

from pydantic import Field

from bitlathe.manifest import GRID_FEATURES, Options, StepManifest


class AwqOptions(Options):
    duo_scaling: bool | Literal["both"] = Field(
        "both", description="Whether the scales follow the weights' sizes as well as the inputs'."
    )
    grid: int = Field(20, ge=1, le=1000, description="How many exponents to try.")
    clip: bool = Field(True, description="Also clip each group of weights to its best range.")


MANIFEST = StepManifest(
    api_version=1,
    summary="AWQ: scales up the columns with large inputs, and clips, so that rounding harms less.",
    implementation="bitlathe_awq._step:Awq",
    options=AwqOptions,
    calibration="inputs",
    features=GRID_FEATURES,
    as_algorithm="rtn",
)
