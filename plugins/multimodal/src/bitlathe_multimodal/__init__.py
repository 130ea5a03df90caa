from bitlathe.manifest import AdapterManifest

MANIFEST = AdapterManifest(
    api_version=1,
    summary="Multimodal models: quantizes the language model alone, and calibrates on images.",
    implementation="bitlathe_multimodal._adapter:Multimodal",
)
