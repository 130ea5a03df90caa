from bitlathe.manifest import GRID_FEATURES, AllocatorManifest

MANIFEST = AllocatorManifest(
    api_version=1,
    summary="Weighs rounding noise by squared gradients, and solves the knapsack.",
    implementation="bitlathe_fisher._allocator:Fisher",
    features=GRID_FEATURES,
)
