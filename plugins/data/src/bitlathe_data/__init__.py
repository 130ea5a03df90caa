from bitlathe.manifest import AdapterManifest

MANIFEST = AdapterManifest(
    api_version=1,
    summary="Reads --dataset: text, JSON, CSV and Parquet files, Hub data sets and Python lists.",
    implementation="bitlathe_data._adapter:Data",
)
