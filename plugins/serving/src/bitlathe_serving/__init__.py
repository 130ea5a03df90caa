from bitlathe.manifest import AdapterManifest

MANIFEST = AdapterManifest(
    api_version=1,
    summary="Marks the layers that servers fuse, and counts the GPUs they can split over.",
    implementation="bitlathe_serving._adapter:Serving",
)
