from bitlathe.manifest import AdapterManifest

MANIFEST = AdapterManifest(
    api_version=1,
    summary="Mixtures of experts: quantizes each expert, and keeps routers in float.",
    implementation="bitlathe_moe._adapter:MixtureOfExperts",
)
