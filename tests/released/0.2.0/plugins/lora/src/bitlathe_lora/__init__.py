from bitlathe.manifest import AdapterManifest

MANIFEST = AdapterManifest(
    api_version=1,
    summary="Merges a LoRA adapter into its base, one tensor at a time.",
    implementation="bitlathe_lora._adapter:Lora",
)
