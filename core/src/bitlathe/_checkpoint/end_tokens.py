"""Mend two faults that fine-tuning leaves in a decoder's files, and that keep it from answering.

Training often has the tokenizer append the end token to every text, which would close each prompt.
And it often brings a new end token, of which the generation settings know nothing.
"""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from jinja2 import TemplateError

from bitlathe._model.files import ModelFiles, read_json
from bitlathe._model.model import Model
from bitlathe._model.tokenizer import load_tokenizer
from bitlathe.errors import ModelError

_GENERATION, _BACKEND, _SETTINGS = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
)
_ANSWER = "The-last-word"


@dataclass
class Mended:
    documents: dict[str, dict[str, Any]] = field(default_factory=dict)
    """What the output has in place of the source's files of these names."""
    notices: list[str] = field(default_factory=list)


def mend_end_tokens(model: Model) -> Mended:
    mended = Mended()
    if model.layout.task or not model.files.has_tokenizer():
        return mended
    # A tokenizer that does not load here, as for want of trust in its code, is copied as it is.
    with suppress(ModelError):
        tokenizer = load_tokenizer(model.files)
        _open_prompts(model.files, tokenizer, mended)
        _declare_end_tokens(model, tokenizer, mended)
    return mended


def _open_prompts(files: ModelFiles, tokenizer: Any, mended: Mended) -> None:
    names, end = files.side_files(), tokenizer.eos_token
    settings = read_json(files.folder / _SETTINGS) if _SETTINGS in names else {}
    if settings.get("add_eos_token"):
        mended.documents[_SETTINGS] = settings | {"add_eos_token": False}
    if _BACKEND in names and tokenizer("a").input_ids[-1] == tokenizer.eos_token_id:
        backend = read_json(files.folder / _BACKEND)
        processor = backend.get("post_processor") or {}
        for step in processor.get("processors", [processor]):
            if step.get("single") and step["single"][-1].get("SpecialToken", {}).get("id") == end:
                step["single"].pop()
                mended.documents[_BACKEND] = backend
    if mended.documents:
        mended.notices.append(f"The output's tokenizer no longer appends {end} to every prompt.")


def _declare_end_tokens(model: Model, tokenizer: Any, mended: Mended) -> None:
    if _GENERATION in model.files.side_files():
        settings = read_json(model.files.folder / _GENERATION)
    else:
        # From then on transformers reads the new file alone, so it gets what config.json gave.
        settings = json.loads(model.skeleton.generation_config.to_json_string())
        settings.pop("_from_model_config", None)
    declared = settings.get("eos_token_id")
    declared = [declared] if isinstance(declared, int) else declared or []
    known = [*declared, tokenizer.eos_token_id]
    ends = dict.fromkeys([tokenizer.eos_token_id, _unknown_end_of_turn(tokenizer, known)])
    vocabulary = range(model.text_config.vocab_size)
    if missing := [token for token in ends if token not in declared and token in vocabulary]:
        mended.documents[_GENERATION] = settings | {"eos_token_id": [*declared, *missing]}
        texts = " and ".join(tokenizer.convert_ids_to_tokens(missing))
        mended.notices.append(f"The output also stops at {texts}, which {_GENERATION} lacked.")


def _unknown_end_of_turn(tokenizer: Any, known: list[int]) -> int | None:
    """The added token with which the chat template closes an answer, if none of `known` does."""
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": _ANSWER}]
    try:
        text = tokenizer.apply_chat_template(chat, tokenize=False)
    except (TemplateError, TypeError, ValueError):  # it has no template, or that wants more
        return None
    closing = tokenizer(text.partition(_ANSWER)[2], add_special_tokens=False).input_ids
    added = tokenizer.added_tokens_decoder
    markers = [token for token in closing if token in added and added[token].content.strip()]
    return markers[0] if markers and set(known).isdisjoint(closing) else None
