"""Entries of `targets` and `ignore`: a whole name, `re:` and a regex, or a class."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator

from bitlathe.contracts import Rule

Names = Annotated[list[str], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]


def as_rule(entry: str, **fields: Any) -> Rule:
    pattern, match = entry, "class" if is_class(entry) else "name"
    if entry.startswith("re:"):
        pattern, match = as_regex(entry), "regex"
    return Rule.parse({"pattern": pattern, "match": match, **fields}, f"for {entry!r}")


def as_regex(entry: str) -> str:
    """The format matches a regex from the start, and leaves its end open."""
    return f"^(?:{entry[3:]})" if entry.startswith("re:") else f"^{re.escape(entry)}$"


def is_class(entry: str) -> bool:
    return entry[:1].isupper() and "." not in entry


def in_order(rules: list[Rule]) -> list[Rule]:
    """Whole names, then regexes in alphabetical order, then classes."""
    ranks = {"name": 0, "regex": 1, "class": 2}
    return sorted(rules, key=lambda r: (ranks[r.match], r.pattern[4:-1] * (r.match == "regex")))
