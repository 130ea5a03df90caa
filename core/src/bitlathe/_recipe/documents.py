"""Parse a JSON or YAML file as people save and paste it, within limits."""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from bitlathe._support.text import read_text
from bitlathe.errors import RecipeError

MAX_BYTES = 32 * 2**20
MAX_YAML_BYTES = 4 * 2**20
MAX_DEPTH = 32
MAX_VALUES = 1_000_000

_LOADER: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_CONTENT_START = re.compile(r"""\s*(\{|\[|---|- |["']?[\w.-]+["']?\s*:(\s|$))""")


def read_document(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise RecipeError(f"{path} is over the limit of {MAX_BYTES >> 20} MB for a recipe.")
        return parse_document(read_text(path), str(path))
    except UnicodeError as error:
        raise RecipeError(f"Cannot read {path}: {error}. Save it as UTF-8.") from None
    except OSError as error:
        raise RecipeError(f"Cannot read {path}: {error.strerror}.") from None


def parse_document(text: str, where: str) -> dict[str, Any]:
    text = _unwrap(text)
    try:
        if text.lstrip().startswith("{"):
            document = json.loads(text, object_pairs_hook=_unique_keys)
        else:
            _check_yaml(text)
            document = yaml.load(text, _UniqueKeyLoader)
        _check_depth(document)
    except RecursionError:
        raise RecipeError(f"{where} is nested deeper than the limit of {MAX_DEPTH}.") from None
    except (ValueError, TypeError, LookupError, AttributeError, yaml.YAMLError) as error:
        # PyYAML lets built-in errors out of its constructors for tagged values.
        raise RecipeError(f"{where} cannot be read: {' '.join(str(error).split())}") from None
    if not isinstance(document, dict) or not document:
        raise RecipeError(f"{where} holds no settings.")
    return document


def _unwrap(text: str) -> str:
    """Blank out what a web page adds, so that line numbers in errors stay true."""
    lines = text.replace("\N{NO-BREAK SPACE}", " ").split("\n")
    for number, line in enumerate(lines):
        bare = line.strip()
        if bare.startswith("```") or re.fullmatch(r"\|[-:| ]*\|", bare):
            lines[number] = ""
        elif len(bare) > 1 and bare[0] == bare[-1] == "|":
            lines[number] = bare[1:-1].removeprefix(" ").rstrip()
    first = next((n for n, line in enumerate(lines) if _CONTENT_START.match(line)), 0)
    return "\n" * first + "\n".join(lines[first:])


def _unique_keys(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    mapping: dict[Any, Any] = {}
    for key, value in pairs:
        if key in mapping and mapping[key] != value:
            raise ValueError(f"the key {key!r} is given twice, with different values")
        mapping[key] = value
    return mapping


class _UniqueKeyLoader(_LOADER):
    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        keys = [key.value for key, _ in node.value if isinstance(key.value, str)]
        _unique_keys([(key, position) for position, key in enumerate(keys)])
        return super().construct_mapping(node, deep)


def _plain_argument(loader: Any, name: str, node: yaml.Node) -> Any:
    """Tools dump an enum or a device as a call with one word. The word is read, and nothing run."""
    words = loader.construct_sequence(node, deep=True)
    if len(words) != 1 or not re.fullmatch(r"[\w:-]+", words[0]):
        raise ValueError(f"it holds a Python object, {name}")
    return words[0]


_UniqueKeyLoader.add_multi_constructor("tag:yaml.org,2002:python/object/apply:", _plain_argument)


def _check_yaml(text: str) -> None:
    """Count values as aliases would expand them, before anything is built."""
    if len(text) > MAX_YAML_BYTES:
        raise ValueError(f"it is over the limit of {MAX_YAML_BYTES >> 20} MB for YAML")
    total = 0
    opened: list[tuple[str | None, int]] = []
    sizes: dict[str | None, int] = {}
    for event in yaml.parse(text, _LOADER):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, total))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            sizes[anchor] = total - start
        total += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(opened) > MAX_DEPTH:
            raise RecursionError
        if total > MAX_VALUES:
            raise ValueError(
                f"with its aliases expanded it is over the limit of {MAX_VALUES} values"
            )


def _check_depth(value: Any, depth: int = 0) -> None:
    if depth > MAX_DEPTH:
        raise RecursionError
    if isinstance(value, dict | list):
        for member in value.values() if isinstance(value, dict) else value:
            _check_depth(member, depth + 1)
