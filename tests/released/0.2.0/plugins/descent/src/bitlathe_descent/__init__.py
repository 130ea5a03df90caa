from pydantic import Field

from bitlathe.manifest import AlgorithmManifest, Options


class DescentOptions(Options):
    passes: int = Field(3, ge=0, description="Passes over the columns.")


MANIFEST = AlgorithmManifest(
    api_version=1,
    summary="Coordinate descent on each layer's output error.",
    implementation="bitlathe_descent.algorithm:Descent",
    options=DescentOptions,
    calibration="inputs",
    observer="mse",
)
