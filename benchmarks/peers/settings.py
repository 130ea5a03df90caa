"""On a CPU every tool works in float32 and batches of 1. On a GPU it has the usual settings."""

import os

import torch

DEVICE = os.environ.get("BENCHMARK_DEVICE", "cpu")
ON_CPU = DEVICE == "cpu"
DTYPE = torch.float32 if ON_CPU else "auto"
