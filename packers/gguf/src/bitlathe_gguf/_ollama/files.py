"""The files that tell Ollama how to run the model: a Modelfile, and the same for the Hub."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bitlathe.errors import ModelError
from bitlathe_gguf import MODELFILE, PARAMS_FILE, TEMPLATE_FILE
from bitlathe_gguf._ollama.translation import Translation
from bitlathe_gguf._settings import read_settings, sampling_defaults

# Ollama's names for GGUF's sampling keys, where they differ.
_NAMES = {"temp": "temperature", "penalty_repeat": "repeat_penalty"}


def parameters(source: Path, end_texts: Sequence[str], translation: Translation) -> dict[str, Any]:
    path = source / "generation_config.json"
    stated = {_NAMES.get(key, key): value for key, value in sampling_defaults(source).items()}
    strings = read_settings(path).get("stop_strings") or []
    strings = strings if isinstance(strings, list) else [strings]
    if not all(isinstance(text, str) for text in strings):
        raise ModelError(f"{path} has {strings!r} for stop_strings: make it a list of strings.")
    stops = dict.fromkeys(filter(None, [*end_texts, translation.end_of_turn, *strings]))
    # Ollama penalizes repetition unless it is told not to.
    return {"stop": list(stops), "repeat_penalty": 1.0, **stated}


def write(gguf: Path, translation: Translation, parameters: dict[str, Any]) -> None:
    lines = [f"FROM ./{gguf.name}"]
    for name, value in parameters.items():
        values = map(_quoted, filter(_survives, value)) if name == "stop" else [value]
        lines += [f"PARAMETER {name} {own}" for own in values]
    if translation.parser:
        lines.append(f"PARSER {translation.parser}")
    if translation.template:
        lines.append(f'TEMPLATE """{translation.template}"""')
        _write(gguf.parent / TEMPLATE_FILE, translation.template)
    _write(gguf.parent / MODELFILE, "\n".join(lines) + "\n")
    _write(gguf.parent / PARAMS_FILE, json.dumps(parameters, indent=2, ensure_ascii=False) + "\n")


def remarks(parameters: dict[str, Any]) -> list[str]:
    lost = [text for text in parameters["stop"] if not _survives(text)]
    return [f"a Modelfile cannot hold the stop word {text!r}" for text in lost]


def _survives(text: str) -> bool:
    """A Modelfile has no escapes, and its reader drops what is not printable."""
    ends_early = re.search(r'"""\s*\n', text)
    return not ends_early and all(c.isprintable() or c in "\n\t" for c in text)


def _quoted(text: str) -> str:
    return f'"""{text}"""' if '"' in text or "\n" in text else f'"{text}"'


def _write(path: Path, text: str) -> None:
    path.write_text(text, encoding="utf-8", newline="\n")
