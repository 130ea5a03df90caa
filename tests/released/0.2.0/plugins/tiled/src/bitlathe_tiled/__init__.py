from bitlathe.manifest import Capabilities, PackerManifest

TILE_ROWS, TILE_COLUMNS = 16, 64

MANIFEST = PackerManifest(
    api_version=1,
    summary="Tiles of 16 x 64 codes, each with its own scales.",
    implementation="bitlathe_tiled.packer:Tiled",
    quant_method="tiled",
    capabilities=Capabilities(
        bits=(4, 8),
        group_sizes=(TILE_COLUMNS,),
        asymmetric=False,
        signed_scales=False,
        scale_dtype="bfloat16",
        shape_multiples=(TILE_ROWS, TILE_COLUMNS),
    ),
)
