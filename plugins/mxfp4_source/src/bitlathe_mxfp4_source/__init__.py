from bitlathe.manifest import AdapterManifest

MANIFEST = AdapterManifest(
    api_version=1,
    summary="Reads experts that are stored in MXFP4 as bfloat16.",
    implementation="bitlathe_mxfp4_source._adapter:Mxfp4Source",
)
