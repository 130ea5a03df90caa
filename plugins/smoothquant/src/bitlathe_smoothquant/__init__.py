from typing import Literal, Self

from pydantic import Field, model_validator

from bitlathe.manifest import GRID_FEATURES, Options, StepManifest


class SmoothQuantOptions(Options):
    strength: float | None = Field(
        None,
        ge=0,
        le=1,
        description="How much unevenness moves to the weights. Default: 0.5; 0.4 up to 4 bits.",
    )
    measure: Literal["range", "rms"] | None = Field(
        None,
        description="A channel's size. Default: the range for a static integer scale, else rms.",
    )
    method: Literal["smoothquant", "log_equalization"] = Field(
        "smoothquant", description="log_equalization looks at the inputs alone, with no strength."
    )

    @model_validator(mode="after")
    def _strength_has_an_effect(self) -> Self:
        if self.method == "log_equalization" and self.strength is not None:
            raise ValueError("log_equalization takes no strength")
        return self


MANIFEST = StepManifest(
    api_version=1,
    summary="SmoothQuant: moves the inputs' outliers into the weights, which round more easily.",
    implementation="bitlathe_smoothquant._step:SmoothQuant",
    options=SmoothQuantOptions,
    calibration="inputs",
    features=GRID_FEATURES,
)
