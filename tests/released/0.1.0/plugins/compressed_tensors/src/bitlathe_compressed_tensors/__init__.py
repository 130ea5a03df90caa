from bitlathe.manifest import Capabilities, PackerManifest

MANIFEST = PackerManifest(
    api_version=1,
    summary="compressed-tensors, pack-quantized. Also reads llm-compressor recipes.",
    implementation="bitlathe_compressed_tensors._packer:CompressedTensors",
    quant_method="compressed-tensors",
    recipe_files=("recipe.yaml",),
    aliases={"llm_compressor": ()},
    # Readers hold scales in the model's type, whatever type the file has.
    capabilities=Capabilities(bits=(2, 3, 4, 5, 6, 7, 8), scale_dtype="model"),
)
