from bitlathe.manifest import GRID_FEATURES, AlgorithmManifest

MANIFEST = AlgorithmManifest(
    api_version=1,
    summary="Rounds to the nearest grid point. Needs no data.",
    implementation="bitlathe_rtn._algorithm:RoundToNearest",
    calibration="none",
    observer="minmax",
    features=GRID_FEATURES,
)
IMATRIX = AlgorithmManifest(
    api_version=1,
    summary="Rounds to the nearest point of a grid that favours the columns with large inputs.",
    implementation="bitlathe_rtn._imatrix:Imatrix",
    calibration="inputs",
    observer="mse",
    features=GRID_FEATURES,
)
