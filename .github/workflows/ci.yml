name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run
        env:
          # CPU builds of torch: two environments with the CUDA build would fill the runner's disk.
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
