"""Compare a checkpoint's tokenizer with its source's. The weights' score cannot see it."""

import filecmp
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from bitlathe._jobs import probes
from bitlathe._model.files import ModelFiles
from bitlathe._model.model import Model
from bitlathe._model.side_files import is_document
from bitlathe._model.tokenizer import load_tokenizer
from bitlathe._support.text import some
from bitlathe.contracts import Quality
from bitlathe.errors import ModelError

_TEXTS = (*probes.PLAIN_PROMPTS, *probes.AWKWARD_TEXTS)


def with_tokenizer_judged(quality: Quality, source: Model, files: ModelFiles) -> Quality:
    if not source.files.has_tokenizer() or _are_copies(source.files, files):
        return quality
    if not files.has_tokenizer():
        return replace(quality, differences=("it has no tokenizer",))
    try:
        expected = load_tokenizer(source.files)
    except ModelError:
        return quality  # which was scored on token ids, and there is nothing to compare with
    try:
        found = load_tokenizer(files)
    except ModelError:
        return replace(quality, fault="its tokenizer does not load")
    if _is_scrambled(expected, found):
        return replace(quality, fault="its tokenizer gives tokens other ids than the source's")
    differences = list(_differences(expected, found, is_decoder=not source.layout.task))
    if lost := source.files.end_tokens() - files.end_tokens():
        differences.append(f"it no longer stops at token {min(lost)}")
    return replace(quality, differences=tuple(differences))


def _are_copies(source: ModelFiles, files: ModelFiles) -> bool:
    """Spares the seconds that a large vocabulary takes to load."""
    names = [name for name in {*source.side_files(), *files.side_files()} if not is_document(name)]
    same, _, _ = filecmp.cmpfiles(source.folder, files.folder, names, shallow=False)
    return len(same) == len(names) and source.end_tokens() <= files.end_tokens()


def _is_scrambled(expected: Any, found: Any) -> bool:
    """Whether the tokens of ordinary text stand for other rows of the embeddings."""
    tokens = {token for text in probes.PLAIN_PROMPTS for token in expected.tokenize(text)}
    source_ids, ids = expected.get_vocab(), found.get_vocab()
    return any(ids.get(token) != source_ids.get(token) for token in tokens)


def _differences(expected: Any, found: Any, is_decoder: bool) -> Iterator[str]:
    if moved := expected.get_vocab().items() - found.get_vocab().items():
        yield f"its tokenizer lacks or renumbers {some(sorted(repr(token) for token, _ in moved))}"
    for role, token in expected.special_tokens_map.items():
        if isinstance(token, str) and found.special_tokens_map.get(role) != token:
            yield f"its {role} is not {token!r}"

    texts = [*_TEXTS, " ".join(expected.get_added_vocab())]
    source_ids, ids = (
        each(texts, add_special_tokens=False, verbose=False) for each in (expected, found)
    )
    if source_ids.input_ids != ids.input_ids:
        yield "its tokenizer splits text in another way"
    elif expected.batch_decode(ids.input_ids) != found.batch_decode(ids.input_ids):
        yield "its tokenizer decodes to other text"
    elif found(_TEXTS[0]).input_ids not in _framings(expected, is_decoder):
        yield "its tokenizer puts other special tokens round a text"

    if expected.chat_template and not found.chat_template:
        yield "it has lost the chat template"
    elif expected.chat_template != found.chat_template:
        yield "it has another chat template"


def _framings(tokenizer: Any, is_decoder: bool) -> list[list[int]]:
    """A decoder's prompt should stay open, so it may lose an end token left over from training."""
    ids = tokenizer(_TEXTS[0]).input_ids
    return [ids, ids[:-1]] if is_decoder and ids[-1] == tokenizer.eos_token_id else [ids]
