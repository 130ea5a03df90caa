"""Load a model's tokenizer, or its processor."""

from textwrap import shorten
from typing import Any

import transformers

from bitlathe._model.files import ModelFiles
from bitlathe._model.skeleton import quiet_transformers
from bitlathe.errors import ModelError


def load_tokenizer(files: ModelFiles) -> Any:
    tokenizer = _load("AutoTokenizer", files)
    if not tokenizer("a", add_special_tokens=False).input_ids:
        raise ModelError(f"{files.name} has no tokenizer files: add them, or give input_ids rows.")
    return tokenizer


def load_processor(files: ModelFiles) -> Any:
    return _load("AutoProcessor", files)


def _load(auto_class: str, files: ModelFiles) -> Any:
    try:
        with quiet_transformers():
            return getattr(transformers, auto_class).from_pretrained(
                files.folder, trust_remote_code=files.access.trust_remote_code
            )
    except Exception as error:
        what, reason = auto_class.removeprefix("Auto").lower(), shorten(str(error), 300)
        raise ModelError(f"Cannot load the {what} of {files.name}: {reason}") from error
