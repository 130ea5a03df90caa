from bitlathe.manifest import Capabilities, PackerManifest

MANIFEST = PackerManifest(
    api_version=1,
    summary="The AWQ GEMM format: 4 bits, with one scheme for all layers.",
    implementation="bitlathe_auto_awq._packer:AutoAwq",
    quant_method="awq",
    config_files=("quant_config.json",),
    capabilities=Capabilities(bits=(4,), mixed_schemes=False, shape_multiples=(32, 32)),
)
