"""Where this machine keeps the models and data that records name.

A record gets published, so it has only a name and a digest. The paths stay in the user's cache.
"""

import hashlib
import os
from pathlib import Path

from huggingface_hub import cached_assets_path


def public_name(path: str) -> str:
    """`./name` for a local path, which no Hub id looks like. Anything else stays as it is."""
    if not Path(path).is_absolute():
        return path
    return "./" + os.fsencode(Path(path).name).decode(errors="replace")


def remember(path: str | None, digest: str | None) -> None:
    if path and digest and Path(path).is_absolute():
        name = public_name(path)
        known = dict.fromkeys([Path(path), *_remembered(name, digest)])
        _entry(name, digest).write_bytes(b"\0".join(map(bytes, known)))


def recall(name: str, digest: str | None) -> list[Path]:
    """The paths that exist, of those that `name` may stand for. The latest comes first."""
    return [path for path in [*_remembered(name, digest or ""), Path(name)] if path.exists()]


def _remembered(name: str, digest: str) -> list[Path]:
    try:
        stored = _entry(name, digest).read_bytes()
    except OSError:
        return []
    paths = (Path(os.fsdecode(part)) for part in stored.split(b"\0") if part)
    return [path for path in paths if path.exists()]


def _entry(name: str, digest: str) -> Path:
    key = hashlib.sha256(f"{name}\0{digest}".encode(errors="replace")).hexdigest()
    return cached_assets_path("bitlathe", "places") / key
