from bitlathe.manifest import AlgorithmManifest

MANIFEST = AlgorithmManifest(
    api_version=1,
    summary="Rounds to the nearest grid point. Needs no data.",
    implementation="bitlathe_rtn._algorithm:RoundToNearest",
    calibration="none",
    observer="minmax",
)
