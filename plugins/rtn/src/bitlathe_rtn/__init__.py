from bitlathe.manifest import GRID_FEATURES, AlgorithmManifest

MANIFEST = AlgorithmManifest(
    api_version=1,
    summary="Rounds to the nearest grid point. Needs no data.",
    implementation="bitlathe_rtn._algorithm:RoundToNearest",
    calibration="none",
    observer="minmax",
    features=GRID_FEATURES,
)
