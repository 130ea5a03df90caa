from bitlathe.manifest import AdapterManifest

MANIFEST = AdapterManifest(
    api_version=1,
    summary="Reads a source in bitsandbytes' NF4, FP4 or int8 as floats.",
    implementation="bitlathe_bnb_source._adapter:BnbSource",
)
