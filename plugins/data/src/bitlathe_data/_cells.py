"""Read one cell of a row, which a table may have flattened into a string."""

import ast
import json
import math
import re
from collections.abc import Mapping
from typing import Any

from bitlathe.errors import DataError

# What numpy's repr adds to Python's. Strings match first, so that their text is left alone.
_NUMPY_SYNTAX = re.compile(
    r"""(?P<string>'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")(?P<next_string>\s+(?=['"]))?"""
    r"|(?P<gap>(?<=[}\])])\s+(?=[{\[]|array))"
    r"|(?P<nan>\bnan\b)"
    r"|\barray(?=\()|,\s*dtype=[\w<>']+"
)
_NUMBER_WRAPPING = re.compile(r"dtype=[\w.]+|\b(?:array|tensor|np\.\w+)\(")


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    if isinstance(value, float):
        return math.isnan(value)
    return value is None or (isinstance(value, list) and not value)


def is_number(text: str) -> bool:
    return re.fullmatch(r"\s*[-+]?\d[\d.,]*(e[-+]?\d+)?\s*", text) is not None


def holds_text(value: Any) -> bool:
    """Whether any letter is in it. Scores, masks and dates are no loss."""
    if isinstance(value, str):
        return re.search(r"[^\W\d_]", value) is not None and not is_number(value)
    if isinstance(value, Mapping):
        value = list(value.values())
    return isinstance(value, list | tuple) and any(map(holds_text, value))


def holds_content(value: Any) -> bool:
    """Whether any text, image or sound is in it."""
    value = structure(value) if hasattr(value, "ndim") else value
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return any(map(holds_content, value))
    return holds_text(value) or isinstance(value, bytes) or hasattr(value, "getbands")  # PIL's


def structure(value: Any) -> Any:
    """A list or dict, also from its JSON or its Python repr. Any other value stays as it is."""
    if getattr(value, "ndim", 0):
        return value.tolist()
    if isinstance(value, tuple):
        return list(value)
    if not isinstance(value, str) or not re.match(r"\s*[\[{]", value):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        pass
    try:
        return ast.literal_eval(_NUMPY_SYNTAX.sub(_as_python, value.strip()))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return value


def _as_python(match: re.Match[str]) -> str:
    if match["string"]:
        return match["string"] + ("," if match["next_string"] else "")
    if match["gap"]:
        return ","
    return "None" if match["nan"] else ""


def text_of(value: Any) -> str:
    """A cell as text. A list of strings is a paragraph each, and other structures are JSON."""
    if is_blank(value):
        return ""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "\n\n".join(value)
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    if isinstance(value, bytes):
        raise DataError("it holds bytes where text belongs; decode them first")
    return trimmed(str(value))


def trimmed(text: str) -> str:
    """Spaces round a single line are strays. In several lines they may be indentation."""
    return text if "\n" in text else text.strip()


def integers(value: Any) -> list[int] | None:
    """Token ids, a mask or labels. None if the cell holds anything else."""
    if hasattr(value, "reshape"):
        value = value.reshape(-1).tolist()
    if isinstance(value, str):
        if "..." in value:
            raise DataError(
                "a list of numbers is cut short by '...', as numpy prints long arrays; "
                "save the data again as Parquet or JSON Lines"
            )
        bare = _NUMBER_WRAPPING.sub("", value).replace("True", "1").replace("False", "0")
        value = re.findall(r"""[^\s,;\[\]()"']+""", bare)
    if isinstance(value, Mapping | bytes):
        return None
    if isinstance(value, list) and value and all(isinstance(item, list) for item in value):
        value = [number for sequence in value for number in sequence]
    try:
        numbers = [float(item) for item in value]
    except (TypeError, ValueError, OverflowError):
        return None
    if not all(number.is_integer() for number in numbers):
        return None
    return [int(number) for number in numbers]


def without_null_fields(value: Any) -> Any:
    """Arrow gives each object the fields of all its neighbours, as nulls."""
    if isinstance(value, list):
        return [without_null_fields(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: without_null_fields(item)
        for key, item in value.items()
        if item is not None or key in ("content", "value")
    }
