from typing import Literal

from pydantic import Field

from bitlathe.manifest import Capabilities, Options, PackerManifest


class AutoRoundFormatOptions(Options):
    packing_format: Literal["auto_round:auto_gptq", "auto_round:auto_awq", "auto_round"] | None = (
        Field(None, description="Default: the first of these that holds the schemes.")
    )


MANIFEST = PackerManifest(
    api_version=1,
    summary="The auto-round format: GPTQ's or AWQ's tensors, with mixed schemes declared by name.",
    implementation="bitlathe_auto_round._packer:AutoRoundFormat",
    options=AutoRoundFormatOptions,
    quant_method="auto-round",
    config_files=("quantization_config.json",),
    aliases={
        packing: (f"--packing-format={packing}",)
        for packing in ("auto_round:auto_gptq", "auto_round:auto_awq")
    },
    capabilities=lambda options: Capabilities(
        bits=(4,) if options.packing_format == "auto_round:auto_awq" else (2, 3, 4, 8),
        shape_multiples=(32, 32),
    ),
)
