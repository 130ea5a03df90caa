"""Which of a folder's files belong to its model. Only those go into an output."""

import re
from collections.abc import Collection
from fnmatch import fnmatchcase
from pathlib import Path

_DOCUMENTS = ("readme*", "licen[cs]e*", "*_license*", "copying*", "notice*", "use_policy*")
_VOCABULARIES = (
    *("tokenizer.json", "tokenizer*.model*", "spiece.model", "sentencepiece*.model", "*.tiktoken"),
    *("tiktoken.model", "tekken.json", "vocab.json", "vocab.txt"),
)
_TOKENIZER_SETTINGS = (
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt"),
    "normalizer.json",
)
_SETTINGS = (*_TOKENIZER_SETTINGS, "generation_config.json", "*processor_config.json")
# What sentence-transformers runs after the model, such as 1_Pooling and 2_Dense.
_LATER_MODULES = (
    *("modules.json", "sentence_*_config.json", "config_sentence_transformers.json"),
    *("[1-9]_*/config.json", "[1-9]_*/model.safetensors", "[1-9]_*/pytorch_model.bin"),
)
_CODE = ("modeling_*.py", "configuration_*.py", "tokenization_*.py", "*processing_*.py")
_TEMPLATES = ("chat_template.*", "additional_chat_templates/*.jinja", "templates/*.jinja")
# These hold the model's own weights again, in other shards or under other names.
_COPIES = ("model.safetensors", "model-*-of-*", "consolidated*", "adapter_model*")


def is_document(name: str) -> bool:
    """A card or a licence, which no reader needs."""
    return _matches(name, _DOCUMENTS)


def is_vocabulary(name: str) -> bool:
    return _matches(name, _VOCABULARIES)


def beside_another_tokenizer(names: Collection[str], has_template: object) -> list[str]:
    """Those that stay. A template that the new one lacks may be the processor's."""
    replaced = (*_VOCABULARIES, *_TOKENIZER_SETTINGS, *(_TEMPLATES if has_template else ()))
    return [name for name in names if not _matches(name, replaced)]


def may_hold_more_tensors(name: str) -> bool:
    """Such as a draft head's file, which the index does not list."""
    return _matches(name, ["*.safetensors"]) and not _matches(name, _COPIES)


def side_files(folder: Path, names: Collection[str], all_code: bool) -> list[str]:
    """What a model needs beside its config and weights, out of the files `names`."""
    patterns = (
        *_DOCUMENTS,
        *_VOCABULARIES,
        *_SETTINGS,
        *_CODE,
        *_TEMPLATES,
        *_LATER_MODULES,
    )
    needed = {name for name in names if _matches(name, patterns)}
    if all_code:
        needed |= {name for name in names if name.endswith(".py")}
    else:
        needed |= _imported_code(folder, names, ["config.json", *needed])
    return sorted(needed)


def _imported_code(folder: Path, names: Collection[str], starts: list[str]) -> set[str]:
    """The modules that a config's `auto_map` names, and those that they import in turn."""
    found: set[str] = set()
    pending = [name for name in starts if name.endswith(("config.json", ".py"))]
    while pending:
        path = folder / pending.pop()
        text = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
        if path.suffix == ".py":
            modules = re.findall(r"^\s*from \.(?: import )?(\w+)", text, re.MULTILINE)
        else:
            modules = re.findall(r'"(?:[^"]*--)?(\w+)\.[A-Z]\w*"', text)
        fresh = {f"{module}.py" for module in modules}.intersection(names) - found
        found |= fresh
        pending += fresh
    return found


def _matches(name: str, patterns: Collection[str]) -> bool:
    depth = name.count("/")
    return any(fnmatchcase(name.lower(), p) for p in patterns if p.count("/") == depth)
