from pydantic import Field

from bitlathe.manifest import GRID_FEATURES, AlgorithmManifest, Options


class LatheOptions(Options):
    repair: float = Field(
        0.5,
        ge=0,
        le=1,
        description="Inherited error to repair, as a share; twice that in the last two blocks.",
    )
    damp: float = Field(0.2, ge=0, le=100, description="As a share of the Hessian's mean diagonal.")
    two_sided: bool | None = Field(
        None,
        description="Also weigh each layer's outputs, by the whole model's loss. Default: off.",
    )


MANIFEST = AlgorithmManifest(
    api_version=1,
    summary="GPTQ on a target shifted to repair the error that earlier layers left.",
    implementation="bitlathe_lathe._algorithm:Lathe",
    options=LatheOptions,
    calibration="reference",
    observer="mse",
    efforts={"best": {"two_sided": True}},
    weighs_outputs=lambda options: bool(options.two_sided),
    features=GRID_FEATURES,
)
