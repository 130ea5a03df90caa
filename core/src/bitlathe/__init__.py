"""A plugin-based post-training quantizer for language models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from bitlathe.errors import BitlatheError

if TYPE_CHECKING:
    from bitlathe._api import compare, convert, evaluate, load, plan, quantize, verify

__all__ = ["BitlatheError", "compare", "convert", "evaluate", "load", "plan", "quantize", "verify"]


def __getattr__(name: str) -> Any:
    # The functions import torch, which `--help` and plugin manifests must not wait for.
    if name not in __all__:
        raise AttributeError(f"module 'bitlathe' has no attribute {name!r}")
    return getattr(import_module("bitlathe._api"), name)
