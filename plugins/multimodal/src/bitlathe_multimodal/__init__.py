from pydantic import Field

from bitlathe.manifest import AdapterManifest, Options


class MultimodalOptions(Options):
    image_size: int | None = Field(
        None, ge=1, description="Shrink calibration images to this many pixels on the longer side."
    )


MANIFEST = AdapterManifest(
    api_version=1,
    summary="Multimodal models: quantizes the language model alone, and calibrates on images.",
    implementation="bitlathe_multimodal._adapter:Multimodal",
    options=MultimodalOptions,
)
