from typing import Literal

from pydantic import Field

from bitlathe.manifest import Capabilities, Options, PackerManifest
from bitlathe_gguf._types import BLOCK_TYPES, MIXES, NUMBER_TYPES, PRESETS

MODELFILE = "Modelfile"
# What Ollama reads instead, when it takes a model from a Hub repository.
TEMPLATE_FILE, PARAMS_FILE = "template", "params"


class GgufOptions(Options):
    gguf_embeddings: Literal["q8_0", "float"] | None = Field(
        None, description="For the embeddings and the output layer. Default: as the scheme has it."
    )


MANIFEST = PackerManifest(
    api_version=1,
    summary="GGUF for llama.cpp and Ollama: Q4_K_M and their other types.",
    implementation="bitlathe_gguf._packer:Gguf",
    options=GgufOptions,
    quant_method="gguf",
    aliases={
        **{f"gguf:{name.lower()}": (f"--scheme={name}",) for name in MIXES},
        # As in release 0.1.0, so that its unfinished runs resume.
        "gguf:q4_0": ("--scheme=W4A16",),
        "gguf:q8_0": ("--scheme=W8A16",),
    },
    container="model.gguf",
    container_pattern="*.gguf",
    container_files=(MODELFILE, TEMPLATE_FILE, PARAMS_FILE),
    capabilities=Capabilities(
        bits=(4, 5, 8),
        group_sizes=(32,),
        asymmetric=False,
        shape_multiples=(1, 32),
        number_types=NUMBER_TYPES,
        embeddings="packed",
        fuses=False,
    ),
    presets=PRESETS,
    budget_presets=tuple(BLOCK_TYPES),
)
