from bitlathe.manifest import AdapterManifest

MANIFEST = AdapterManifest(
    api_version=1,
    summary="Reads a source that was saved from torch.compile, DDP or FSDP.",
    implementation="bitlathe_wrapped_source._adapter:WrappedSource",
)
