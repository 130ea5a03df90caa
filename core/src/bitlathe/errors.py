"""The exceptions that bitlathe raises. Each message names the cause and, if it can, the remedy."""

__all__ = [
    "BitlatheError",
    "DataError",
    "MissingRuntimeError",
    "ModelError",
    "OutOfMemoryError",
    "OutputError",
    "PluginError",
    "ProcessError",
    "RecipeError",
]


class BitlatheError(Exception):
    """The base of every error below."""


class RecipeError(BitlatheError):
    """An option or recipe file is invalid, or asks for what this model or format cannot do."""


class ModelError(BitlatheError):
    """A model or checkpoint cannot be found, read or run."""


class DataError(BitlatheError):
    """Calibration or evaluation data cannot be read or used."""


class OutputError(BitlatheError):
    """The output folder cannot be used or written."""


class PluginError(BitlatheError):
    """A plugin is missing, broken, or failed during the run."""


class MissingRuntimeError(BitlatheError):
    """The runtime that a checkpoint is to be verified in is not installed."""


class OutOfMemoryError(BitlatheError):
    """The run needs more memory than the device has."""


class ProcessError(BitlatheError):
    """The processes of a distributed run cannot reach each other, or one of them has ended."""
