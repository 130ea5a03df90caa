from typing import Literal

from pydantic import Field

from bitlathe.manifest import Capabilities, Options, PackerManifest


class GgufOptions(Options):
    gguf_embeddings: Literal["q8_0", "float"] | None = Field(
        None, description="For the embeddings and a float output layer. Default: q8_0 if allowed."
    )


MANIFEST = PackerManifest(
    api_version=1,
    summary="GGUF for llama.cpp: Q4_0 and Q8_0, for Llama, Mistral and Qwen models.",
    implementation="bitlathe_gguf._packer:Gguf",
    options=GgufOptions,
    quant_method="gguf",
    aliases={"gguf:q4_0": ("--scheme=W4A16",), "gguf:q8_0": ("--scheme=W8A16",)},
    container="model.gguf",
    capabilities=Capabilities(
        bits=(4, 8), group_sizes=(32,), asymmetric=False, shape_multiples=(1, 32)
    ),
)
