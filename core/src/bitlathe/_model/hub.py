"""The Hugging Face Hub, with each way it can fail turned into one sentence."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from glob import escape
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors

from bitlathe.errors import BitlatheError, ModelError


def looks_like_hub_id(name: str) -> bool:
    return re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name) is not None


def fetch(repo: str, revision: str | None, names: list[str], *, globs: bool = False) -> Path:
    """Download those of the files that exist, and return the snapshot's folder."""
    patterns = names if globs else [escape(name) for name in names]
    with _explained(repo):
        return Path(hub.snapshot_download(repo, revision=revision, allow_patterns=patterns))


def list_files(repo: str, revision: str) -> list[str] | None:
    """The repository's files, or None without a connection."""
    with suppress(Exception):
        return list(hub.list_repo_files(repo, revision=revision))
    return None


def read_header(repo: str, revision: str, file: str) -> dict[str, tuple[str, list[int]]]:
    """A safetensors file's types and shapes, read by range requests."""
    with _explained(repo):
        header = hub.parse_safetensors_file_metadata(repo, file, revision=revision)
    return {name: (info.dtype, info.shape) for name, info in header.tensors.items()}


@contextmanager
def _explained(repo: str) -> Iterator[None]:
    try:
        yield
    except BitlatheError:
        raise
    except Exception as error:
        raise ModelError(_explain(repo, error)) from error


def _explain(repo: str, error: BaseException) -> str:
    cause = error.__cause__ if isinstance(error.__cause__, errors.HfHubHTTPError) else error
    status = getattr(getattr(cause, "response", None), "status_code", None)
    if isinstance(cause, errors.GatedRepoError):
        return f"{repo} is gated: accept its terms on the Hub, then run `hf auth login`."
    if isinstance(cause, errors.RevisionNotFoundError):
        return f"{repo} has no such revision: check --revision."
    if isinstance(cause, errors.RemoteEntryNotFoundError):
        return f"{repo} lacks a file that its index names: use another revision or model."
    if isinstance(cause, errors.RepositoryNotFoundError) or status in (401, 403, 404):
        return (
            f"{repo} is neither a folder nor a Hub model that you can read: check the spelling, "
            "or run `hf auth login` if it is private."
        )
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
        return f"Cannot store {repo} in the Hub cache ({error.strerror}): set HF_HOME elsewhere."
    return (
        f"{repo} is not a folder, is not in the cache, and the Hub cannot be reached "
        f"({type(error).__name__}): check the connection, or pass a local folder."
    )
