from pydantic import Field

from bitlathe.manifest import GRID_FEATURES, Options, StepManifest


class BalanceOptions(Options):
    strength: float = Field(0.3, ge=0, le=1, description="The power of the inputs' sizes.")


MANIFEST = StepManifest(
    api_version=1,
    summary="Scales up the columns with large inputs, and scales those inputs down.",
    implementation="bitlathe_balance.step:Balance",
    options=BalanceOptions,
    calibration="inputs",
    features=GRID_FEATURES,
)
