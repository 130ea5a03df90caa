from typing import Literal

from pydantic import Field

from bitlathe.manifest import GRID_FEATURES, Options, StepManifest


class SmoothQuantOptions(Options):
    strength: float = Field(
        0.5, ge=0, le=1, description="How much of the inputs' unevenness moves to the weights."
    )
    measure: Literal["range", "rms"] | None = Field(
        None,
        description="A channel's size. Default: the range for a static integer scale, else rms.",
    )
    method: Literal["smoothquant", "log_equalization"] = Field(
        "smoothquant", description="log_equalization looks at the inputs alone, with no strength."
    )


MANIFEST = StepManifest(
    api_version=1,
    summary="SmoothQuant: moves the inputs' outliers into the weights, which round more easily.",
    implementation="bitlathe_smoothquant._step:SmoothQuant",
    options=SmoothQuantOptions,
    calibration="inputs",
    features=GRID_FEATURES,
)
