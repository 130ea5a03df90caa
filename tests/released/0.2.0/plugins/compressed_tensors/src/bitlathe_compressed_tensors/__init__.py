from bitlathe.manifest import Capabilities, PackerManifest
from bitlathe_compressed_tensors._types import KV_CACHES, NUMBER_TYPES, PRESETS

MANIFEST = PackerManifest(
    api_version=1,
    summary="compressed-tensors: integers, FP8, NVFP4 and MX. Also reads llm-compressor recipes.",
    implementation="bitlathe_compressed_tensors._packer:CompressedTensors",
    quant_method="compressed-tensors",
    recipe_files=("recipe.yaml",),
    aliases={"llm_compressor": ()},
    capabilities=Capabilities(
        bits=(2, 3, 4, 5, 6, 7, 8),
        scale_dtype="model",  # readers hold scales in the model's type, whatever the file has
        number_types=tuple(NUMBER_TYPES.values()),
        activations=True,
        rotations=True,
        embeddings="on request",
    ),
    presets=PRESETS,
    kv_caches=KV_CACHES,
)
