"""Mend two faults that fine-tuning leaves in a decoder's files, and that keep it from answering.

Training often has the tokenizer append the end token to every text, which would close each prompt.
And it often brings a new end token, of which the generation settings know nothing.
"""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from bitlathe._model.files import ModelFiles, read_json
from bitlathe._model.model import Model
from bitlathe._model.tokenizer import LAST_ANSWER, load_tokenizer, short_chat
from bitlathe.errors import ModelError

_GENERATION, _BACKEND, _SETTINGS = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
)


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
    closing = short_chat(tokenizer).partition(LAST_ANSWER)[2]
    tokens = tokenizer(closing, add_special_tokens=False).input_ids
    ends = [tokenizer.eos_token_id]
    if closing.strip() and {*declared, *ends}.isdisjoint(tokens):
        added = tokenizer.added_tokens_decoder
        markers = [token for token in tokens if token in added and added[token].content.strip()]
        ends += markers[:1]
        if not markers:
            mended.notices.append(
                f"The chat template closes an answer with {closing.strip()!r}, which is no token. "
                "A runtime stops there only if it has that as a stop word."
            )
    vocabulary = range(model.text_config.vocab_size)
    if missing := [token for token in ends if token not in declared and token in vocabulary]:
        mended.documents[_GENERATION] = settings | {"eos_token_id": [*declared, *missing]}
        texts = " and ".join(tokenizer.convert_ids_to_tokens(missing))
        mended.notices.append(f"The output also stops at {texts}, which {_GENERATION} lacked.")
