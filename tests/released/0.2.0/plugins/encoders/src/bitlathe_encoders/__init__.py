from bitlathe.manifest import AdapterManifest

MANIFEST = AdapterManifest(
    api_version=1,
    summary="Models that are no chat decoders: what they take in, and how they are scored.",
    implementation="bitlathe_encoders._adapter:Encoders",
)
