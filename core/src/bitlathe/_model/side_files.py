"""Which of a folder's files belong to its model. Only those go into an output.

An output is made to be published. So files are known by the exact names that loaders read, or
because a config leads to them, and never by a likeness of name.
"""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from bitlathe._support.text import read_text

_LICENCE_KINDS = r"apache|mit|bsd|cc|l?gpl|model|code|weights|agreement"
_DOCUMENT = re.compile(
    rf"readme\.md|(copying|notice|use_policy|((model|code|weights)[-_])?licen[cs]e"
    rf"([-_.]({_LICENCE_KINDS})([-_.]?v?[\d.]*\d)?)?)(\.(md|txt|rst))?"
)
_VOCABULARIES = (
    *("tokenizer.json", "tokenizer.model", "tokenizer.model.v[0-9]", "spiece.model", "*.tiktoken"),
    *("sentencepiece.model", "sentencepiece.bpe.model", "tiktoken.model", "tekken.json"),
    *("vocab.json", "vocab.txt"),
)
_TOKENIZER_SETTINGS = (
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt"),
    "normalizer.json",
)
_TEMPLATES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja")
_PROCESSORS = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
)
# It lists what sentence-transformers runs after the model, such as 1_Pooling and 2_Dense.
_MODULES = "modules.json"
_ROUTER = "router_config.json"
_MODULE_FILES = ("config.json", "model.safetensors", "pytorch_model.bin", _ROUTER)
_READ_BY_NAME = (
    *(*_VOCABULARIES, *_TOKENIZER_SETTINGS, *_TEMPLATES, *_PROCESSORS, "generation_config.json"),
    *(_MODULES, "sentence_*_config.json", "config_sentence_transformers.json"),
)
# Servers look for a draft head beside the weights, although no index lists it.
_DRAFT_HEADS = re.compile(
    r"(model[-_.])?(mtp|nextn|draft)([-_.](head|model|layers?|\d+))*\.safetensors"
)


def is_document(name: str) -> bool:
    """A card or a licence, which no reader needs."""
    return _DOCUMENT.fullmatch(name.lower()) is not None


def is_vocabulary(name: str) -> bool:
    return _matches(name, _VOCABULARIES)


def is_read_by_loaders(name: str) -> bool:
    return _matches(name, _READ_BY_NAME)


def is_draft_head(name: str) -> bool:
    return _DRAFT_HEADS.fullmatch(name.lower()) is not None


def beside_another_tokenizer(names: Collection[str], has_template: object) -> list[str]:
    """Those that stay. A template that the new one lacks may be the processor's."""
    replaced = (*_VOCABULARIES, *_TOKENIZER_SETTINGS, *(_TEMPLATES if has_template else ()))
    return [name for name in names if not _matches(name, replaced)]


def side_files(folder: Path, names: Collection[str]) -> list[str]:
    """What a model needs beside its config and weights, out of the files `names`.

    Files that others lead to are found once those are in `folder`.
    """
    needed = {name for name in names if is_document(name) or is_read_by_loaders(name)}
    pending = ["config.json", *needed]
    while pending:
        fresh = set(_named_by(folder, pending.pop())).intersection(names) - needed
        needed |= fresh
        pending += fresh
    return sorted(needed - {*_MODULE_FILES})


def _named_by(folder: Path, name: str) -> Iterator[str]:
    path = folder / name
    # A file that is absent or damaged leads nowhere, and whoever loads it says why.
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        if path.suffix == ".py":
            imported = re.findall(r"^\s*from \.(?: import )?(\w+)", read_text(path), re.MULTILINE)
            yield from (f"{module}.py" for module in imported)
        elif path.name == _MODULES:
            for module in json.loads(read_text(path)):
                yield from (f"{module['path']}/{own}" for own in _MODULE_FILES)
                yield _code_file(module["type"])
        elif path.name == _ROUTER:
            for route in json.loads(read_text(path))["types"]:
                yield from (f"{name.removesuffix(_ROUTER)}{route}/{own}" for own in _MODULE_FILES)
        elif path.name.endswith("config.json"):
            yield from map(_code_file, _mapped_classes(json.loads(read_text(path))))


def _mapped_classes(config: dict[str, Any]) -> Iterator[str]:
    """Those in its `auto_map`, and in those of the configs inside it."""
    mapped = config.get("auto_map") or {}
    for entry in mapped.values() if isinstance(mapped, dict) else [mapped]:
        yield from filter(None, entry) if isinstance(entry, list) else [entry]
    for inner in config.values():
        if isinstance(inner, dict):
            yield from _mapped_classes(inner)


def _code_file(reference: str) -> str:
    """Of `module.Class`, which may have `repository--` in front."""
    module = reference.rpartition("--")[2].rpartition(".")[0]
    return f"{module}.py"


def _matches(name: str, patterns: Collection[str]) -> bool:
    depth = name.count("/")
    return any(fnmatchcase(name.lower(), p) for p in patterns if p.count("/") == depth)
