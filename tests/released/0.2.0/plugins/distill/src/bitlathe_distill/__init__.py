from pydantic import Field

from bitlathe.manifest import GRID_FEATURES, Options, StepManifest


class DistillOptions(Options):
    passes: int = Field(2, ge=1, description="The most passes over the data.")
    lr: float | None = Field(
        None, gt=0, le=0.5, description="The first update, as a share of a scale. Default: by bits."
    )
    batch: int | None = Field(
        None, ge=1, description="Sequences per update. Default: enough for about 64 updates a pass."
    )
    top: int = Field(128, ge=1, description="How many of the source's likeliest tokens are kept.")


MANIFEST = StepManifest(
    api_version=1,
    summary="Tunes scales, offsets, norms and biases so that the output matches the source's.",
    implementation="bitlathe_distill._step:Distill",
    options=DistillOptions,
    calibration="inputs",
    keeps_aside=1 / 8,
    features=GRID_FEATURES,
)
