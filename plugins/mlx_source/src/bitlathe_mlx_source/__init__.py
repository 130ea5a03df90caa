from bitlathe.manifest import AdapterManifest

MANIFEST = AdapterManifest(
    api_version=1,
    summary="Reads a source that mlx-lm quantized as floats.",
    implementation="bitlathe_mlx_source._adapter:MlxSource",
)
