"""Take out of a config what old versions of transformers saved of the user's own."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

_ACCESS_TOKENS = ("token", "use_auth_token")
_PATHS = ("name_or_path", "_file", "cache_dir")


def without_private(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Without the Hub's access token, and the paths that the model was loaded from."""
    return {
        key: without_private(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if not _is_private(key, value)
    }


def _is_private(key: str, value: Any) -> bool:
    if not isinstance(value, str):
        return False
    return key in _ACCESS_TOKENS or (key.endswith(_PATHS) and Path(value).is_absolute())
