from bitlathe.manifest import AdapterManifest

MANIFEST = AdapterManifest(
    api_version=1,
    summary="Reads a source in FP8 as bfloat16.",
    implementation="bitlathe_fp8_source._adapter:Fp8Source",
)
