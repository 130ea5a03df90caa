from pydantic import Field

from bitlathe.manifest import GRID_FEATURES, ObserverManifest, Options


class PercentileOptions(Options):
    percentile: float = Field(
        99.99, gt=50, le=100, description="The share of values, in percent, within each end."
    )


MANIFEST = ObserverManifest(
    api_version=1,
    summary="Clips the rarest values, so that a few outliers do not stretch a range.",
    implementation="bitlathe_percentile._observer:Percentile",
    options=PercentileOptions,
    features=GRID_FEATURES | {"ranges", "panels"},
)
