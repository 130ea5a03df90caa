"""Load a model's tokenizer, or its processor."""

from collections.abc import Callable
from textwrap import shorten
from typing import Any
from weakref import WeakKeyDictionary

import transformers
from jinja2 import TemplateError

from bitlathe._model.files import ModelFiles
from bitlathe._model.skeleton import quiet_transformers
from bitlathe.contracts import read_tokenizer
from bitlathe.errors import ModelError

LAST_ANSWER = "The-last-word"
# Planning, writing, calibrating and scoring all ask, and a large one takes seconds to load.
_LOADED: WeakKeyDictionary[ModelFiles, Any] = WeakKeyDictionary()


def load_tokenizer(files: ModelFiles) -> Any:
    if files in _LOADED:
        return _LOADED[files]
    tokenizer = _load("tokenizer", read_tokenizer, files)
    if not tokenizer("a", add_special_tokens=False).input_ids:
        raise ModelError(f"{files.name} has no tokenizer files: add them, or give input_ids rows.")
    _LOADED[files] = tokenizer
    return tokenizer


def load_processor(files: ModelFiles) -> Any:
    return _load("processor", transformers.AutoProcessor.from_pretrained, files)


def short_chat(tokenizer: Any) -> str:
    """A question and `LAST_ANSWER` in the model's template. Empty if none takes them."""
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": LAST_ANSWER}]
    try:
        return tokenizer.apply_chat_template(chat, tokenize=False)
    except (TemplateError, TypeError, ValueError):
        return ""


def _load(what: str, read: Callable[..., Any], files: ModelFiles) -> Any:
    try:
        with quiet_transformers():
            return read(files.folder, trust_remote_code=files.access.trust_remote_code)
    except Exception as error:
        reason = shorten(str(error), 300)
        raise ModelError(f"Cannot load the {what} of {files.name}: {reason}") from error
