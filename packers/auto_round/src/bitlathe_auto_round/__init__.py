from typing import Literal

from pydantic import Field

from bitlathe.manifest import Capabilities, Options, PackerManifest


class AutoRoundFormatOptions(Options):
    packing_format: Literal["auto_round:auto_gptq", "auto_round"] | None = Field(
        None, description="Default: the first, which servers load, if every layer is symmetric."
    )


MANIFEST = PackerManifest(
    api_version=1,
    summary="The auto-round format: GPTQ's tensors, with mixed schemes declared by name.",
    implementation="bitlathe_auto_round._packer:AutoRoundFormat",
    options=AutoRoundFormatOptions,
    quant_method="auto-round",
    capabilities=Capabilities(bits=(2, 3, 4, 8), shape_multiples=(32, 32)),
)
