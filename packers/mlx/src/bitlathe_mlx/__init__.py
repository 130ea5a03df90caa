from bitlathe.manifest import Capabilities, NumberType, PackerManifest

AFFINE = NumberType(name="affine", offsets=True)

MANIFEST = PackerManifest(
    api_version=1,
    summary="MLX folders for mlx-lm on a Mac: affine weights of 2 to 6 or 8 bits.",
    implementation="bitlathe_mlx._packer:Mlx",
    quant_method="mlx",
    container="model.safetensors",
    container_pattern="model*.safetensors",
    capabilities=Capabilities(
        bits=(2, 3, 4, 5, 6, 8),
        # With other sizes, MLX's products can be silently wrong.
        group_sizes=(32, 64, 128),
        usual_group_size=64,
        scale_dtype="model",
        shape_multiples=(1, 32),
        number_types=(AFFINE,),
        embeddings="packed",
        fuses=False,
    ),
)
