"""A model's JSON files of settings, and the sampling defaults among them."""

import json
from pathlib import Path
from typing import Any

from bitlathe.errors import ModelError

# transformers' names, and those of GGUF's `general.sampling` keys.
_SAMPLING_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
# What transformers uses where a model that samples is silent. It may not even save these.
_WHEN_SAMPLING = {"temperature": 1.0, "top_k": 50, "top_p": 1.0}


def read_settings(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    if not path.exists():
        return {}
    try:
        return {**json.loads(path.read_bytes())}
    except (OSError, ValueError, TypeError) as error:
        raise ModelError(f"{path} is not a readable JSON object ({error}): restore it.") from error


def sampling_defaults(folder: Path) -> dict[str, float]:
    """By GGUF's names. Empty for a model that says nothing of sampling."""
    path = folder / "generation_config.json"
    settings = read_settings(path)
    if settings.get("do_sample"):
        settings = _WHEN_SAMPLING | settings
    elif settings.get("do_sample") is False:
        settings["temperature"] = 0
    defaults = {}
    for name, key in _SAMPLING_KEYS.items():
        if (value := settings.get(name)) is None:
            continue
        if not isinstance(value, int | float):
            raise ModelError(f"{path} has {value!r} for {name}: make it a number.")
        defaults[key] = int(value) if name == "top_k" else float(value)
    return defaults
