"""A folder's tokenizer, as its model was trained with it."""

import json
from pathlib import Path
from typing import Any

# A multimodal model may keep its chat template in its processor's files alone.
_PROCESSOR_FILES = ("chat_template.json", "processor_config.json")


def read_tokenizer(folder: Path, trust_remote_code: bool = False) -> Any:
    """transformers' tokenizer, with the model's chat template wherever that is stored."""
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    if _is_misread(tokenizer, folder):
        tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    for name in _PROCESSOR_FILES:
        if not tokenizer.chat_template:
            tokenizer.chat_template = _document(folder / name).get("chat_template")
    return tokenizer


def _is_misread(tokenizer: Any, folder: Path) -> bool:
    """Some versions run a byte-level file as SentencePiece, if its config names such a class."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if not (backend and getattr(backend.model, "byte_fallback", False)):
        return False
    splitter = _document(folder / "tokenizer.json").get("pre_tokenizer") or {}
    return any(
        step.get("type") == "ByteLevel" for step in splitter.get("pretokenizers", [splitter])
    )


def _document(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.exists() else {}
