"""The side files of a merged model: its base's, under those that were saved with the adapter."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from bitlathe._model import side_files
from bitlathe._model.files import ModelFiles, copy_files, read_json

_SETTINGS, _SPECIAL_TOKENS = "tokenizer_config.json", "special_tokens_map.json"
_TEMPLATE, _TEMPLATE_KEY = "chat_template.jinja", "chat_template"
# Tokenizers look for a template in the first, and processors in the others.
_MAY_HOLD_TEMPLATE = (_SETTINGS, "chat_template.json", "processor_config.json")
# These describe the merged tensors, or only how they were held for training.
_OF_THE_WEIGHTS = (
    *("architectures", "auto_map", "vocab_size", "tie_word_embeddings"),
    *("dtype", "torch_dtype", "use_cache"),
)


def overlay(base: ModelFiles, own_folder: Path, own_names: Collection[str], folder: Path) -> None:
    """Only the base's card says what the model is, so the adapter's documents are left out."""
    own = [name for name in own_names if not side_files.is_document(name)]
    inline = _inline_templates(own_folder, own)
    has_template = bool(inline) or _TEMPLATE in own
    has_vocabulary = any(map(side_files.is_vocabulary, own))

    inherited = base.side_files()
    if has_vocabulary:
        inherited = side_files.beside_another_tokenizer(inherited, has_template)
    elif has_template:
        inherited = [name for name in inherited if not _is_template(name)]
    if base.folder == own_folder:  # PEFT has written its card there, with local paths
        inherited = [name for name in inherited if name != "README.md"]
    copy_files(base.folder, inherited, folder)
    if has_template:
        for name in _MAY_HOLD_TEMPLATE:
            _drop_keys(folder / name, [_TEMPLATE_KEY])

    # Without a vocabulary the tokenizer is still the base's, and only some of its settings change.
    settings = _read(folder / _SETTINGS)
    own_settings = _read(own_folder / _SETTINGS)
    _drop_keys(folder / _SPECIAL_TOKENS, own_settings)  # which would overrule them
    copy_files(own_folder, own, folder)
    settings |= own_settings
    if not has_template and (template := _read(base.folder / _SETTINGS).get(_TEMPLATE_KEY)):
        settings[_TEMPLATE_KEY] = template
    if settings != _read(folder / _SETTINGS):
        _write(folder / _SETTINGS, settings)

    # This is the one place in which both tokenizers and processors look.
    if _TEMPLATE not in own and len(inline) == 1 and isinstance(inline[0], str):
        (folder / _TEMPLATE).write_bytes(inline[0].encode())


def trained_config(base: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
    """The config that the adapter was trained under, as with longer RoPE, if it was saved."""
    if not saved or saved.get("model_type") != base.get("model_type"):
        return dict(base)
    config = {key: value for key, value in saved.items() if key not in _OF_THE_WEIGHTS}
    config |= {key: base[key] for key in _OF_THE_WEIGHTS if key in base}
    if isinstance(base.get("text_config"), dict) and isinstance(saved.get("text_config"), dict):
        config["text_config"] = trained_config(base["text_config"], saved["text_config"])
    return config


def _is_template(name: str) -> bool:
    return name.startswith("chat_template.") or name.endswith(".jinja")


def _inline_templates(folder: Path, names: Collection[str]) -> list[Any]:
    found = (_read(folder / n).get(_TEMPLATE_KEY) for n in _MAY_HOLD_TEMPLATE if n in names)
    return [template for template in found if template]


def _drop_keys(path: Path, keys: Collection[str]) -> None:
    document = _read(path)
    if not document.keys().isdisjoint(keys):
        _write(path, {key: value for key, value in document.items() if key not in keys})


def _read(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _write(path: Path, document: dict[str, Any]) -> None:
    path.write_text(json.dumps(document, indent=2), encoding="utf-8")
