from pydantic import Field

from bitlathe.manifest import GRID_FEATURES, Options, StepManifest


class DistillOptions(Options):
    """Users set each field after a colon: --step distill:passes=20."""

    passes: int = Field(10, ge=1, description="Passes over the data, with one update each.")
    lr: float = Field(0.01, gt=0, le=1, description="The first update, as a share of each scale.")


MANIFEST = StepManifest(
    api_version=1,
    summary="Tunes the scales against the source model's predictions, with the codes fixed.",
    implementation="bitlathe_distill.step:DistillStep",
    options=DistillOptions,
    calibration="inputs",
    features=GRID_FEATURES,
)
