from pydantic import Field

from bitlathe.manifest import GRID_FEATURES, Options, StepManifest


class RetuneOptions(Options):
    rounds: int = Field(3, description="Steps of descent.")


MANIFEST = StepManifest(
    api_version=1,
    summary="Tunes every scale against the KL divergence from the source.",
    implementation="bitlathe_retune.step:Retune",
    options=RetuneOptions,
    calibration="inputs",
    features=GRID_FEATURES,
)
