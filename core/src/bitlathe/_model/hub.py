"""The Hugging Face Hub, with each way it can fail turned into one sentence."""

import re
from collections.abc import Callable
from contextlib import suppress
from glob import escape
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub as hub
import tenacity
from huggingface_hub import errors

from bitlathe.errors import ModelError

Reply = TypeVar("Reply")

# The client retries its downloads in this way, but not its listings and header reads.
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
# By name, since each major version of the client has another HTTP library.
_TRANSIENT_ERRORS = {"TimeoutError", "TimeoutException", "ReadError", "RemoteProtocolError"}
_ATTEMPTS = 6
_BACKOFF = tenacity.wait_exponential(max=8)


def looks_like_hub_id(name: str) -> bool:
    return re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name) is not None


def fetch(repo: str, revision: str | None, names: list[str]) -> Path:
    """Download those of the files that exist, and return the snapshot's folder."""
    patterns = [escape(name) for name in names]
    folder = _ask(
        repo, lambda: hub.snapshot_download(repo, revision=revision, allow_patterns=patterns)
    )
    return Path(folder)


def list_files(repo: str, commit: str) -> list[str] | None:
    """The files that `fetch` saw in the repository. None if it could only look in the cache."""
    with suppress(errors.CachedRepoTreeNotFoundError):
        return sorted(file.path for file in hub.get_cached_repo_tree(repo, revision=commit))
    return None


def read_header(repo: str, commit: str, file: str) -> dict[str, tuple[str, list[int]]]:
    """A safetensors file's types and shapes, read by range requests."""
    header = _ask(repo, lambda: hub.parse_safetensors_file_metadata(repo, file, revision=commit))
    return {name: (info.dtype, info.shape) for name, info in header.tensors.items()}


def _ask(repo: str, request: Callable[[], Reply]) -> Reply:
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_is_transient),
        stop=tenacity.stop_after_attempt(_ATTEMPTS),
        wait=_BACKOFF,
        reraise=True,
    )
    try:
        return retrying(request)
    except Exception as error:
        raise ModelError(_explain(repo, error)) from error


def _is_transient(error: BaseException) -> bool:
    kinds = {kind.__name__ for own in (error, error.__cause__) for kind in type(own).__mro__}
    return _status(error) in _TRANSIENT_STATUSES or not kinds.isdisjoint(_TRANSIENT_ERRORS)


def _cause(error: BaseException) -> Any:
    """The server's reply, which the client may have wrapped in a cache miss."""
    return error.__cause__ if isinstance(error.__cause__, errors.HfHubHTTPError) else error


def _status(error: BaseException) -> int | None:
    response = getattr(_cause(error), "response", None)
    return getattr(response, "status_code", None)


def _explain(repo: str, error: BaseException) -> str:
    cause, status = _cause(error), _status(error)
    if isinstance(cause, errors.GatedRepoError):
        return f"{repo} is gated: accept its terms on the Hub, then run `hf auth login`."
    if isinstance(cause, errors.RevisionNotFoundError):
        return f"{repo} has no such revision: check --revision."
    if isinstance(cause, errors.RemoteEntryNotFoundError):
        return f"{repo} lacks a file that its index names: use another revision or model."
    if status == 403:
        return (
            f"Your token lacks the permission to read {repo}. In the Hub's settings, let a "
            "fine-grained token read this repository, or public gated ones; or run "
            "`hf auth login` with another token."
        )
    if isinstance(cause, errors.RepositoryNotFoundError) or status in (401, 404):
        return (
            f"{repo} is neither a folder nor a Hub model that you can read: check the spelling, "
            "or run `hf auth login` if it is private."
        )
    if status == 429:
        return (
            f"The Hub's rate limit stopped the reading of {repo}: wait five minutes. "
            "`hf auth login` raises the limit."
        )
    if status:
        return f"The Hub answered with error {status} for {repo}: try again later."
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
        return f"Cannot store {repo} in the Hub cache ({error.strerror}): set HF_HOME elsewhere."
    return (
        f"{repo} is not a folder, is not wholly in the cache, and the Hub cannot be reached "
        f"({type(error).__name__}): check the connection and HF_HUB_OFFLINE, or pass a folder."
    )
