from bitlathe.manifest import GRID_FEATURES, ObserverManifest

MANIFEST = ObserverManifest(
    api_version=1,
    summary="Spans each group's minimum and maximum.",
    implementation="bitlathe_minmax._observer:MinMax",
    features=GRID_FEATURES | {"ranges", "panels"},
)
