from typing import Literal

from pydantic import Field

from bitlathe.manifest import Capabilities, Options, PackerManifest


class AutoGptqOptions(Options):
    checkpoint_format: Literal["gptq", "gptq_v2"] = Field(
        "gptq", description="gptq stores zero points less one; gptq_v2, as they are."
    )


MANIFEST = PackerManifest(
    api_version=1,
    summary="The GPTQ format, with g_idx for dynamic act-order.",
    implementation="bitlathe_auto_gptq._packer:AutoGptq",
    options=AutoGptqOptions,
    quant_method="gptq",
    config_files=("quantize_config.json",),
    capabilities=lambda options: Capabilities(
        bits=(2, 3, 4, 8),
        group_index=True,
        # A zero point of 0 has no safe encoding once one is subtracted.
        lowest_zero=int(options.checkpoint_format == "gptq"),
        shape_multiples=(32, 32),
    ),
)
