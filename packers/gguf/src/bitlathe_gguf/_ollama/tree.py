"""A template as a tree, which Python can render and Go can read."""

import itertools
import re
import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from bitlathe_gguf._ollama.spellings import Spelling, quote

Scope = Mapping[str, Any]
"""The value of each Go expression at one place in a template."""


@dataclass(frozen=True)
class Level:
    """A list that a template goes through, such as the messages or a tool's parameters."""

    name: str
    """Under this, a scope has the scopes of the items."""
    go: str = field(compare=False)
    """The loop, with BODY on a line of its own."""
    variables: Mapping[str, str] = field(compare=False)
    """The Go that declares each. One may use those before it."""
    conditions: tuple[str, ...] = field(compare=False)
    """What the text for an item may depend on, the likeliest first."""


@dataclass(frozen=True)
class Field:
    expression: str
    spelling: Spelling | None = None


@dataclass(frozen=True)
class Branch:
    condition: str
    then: "Pattern"
    otherwise: "Pattern"


@dataclass(frozen=True)
class Loop:
    level: Level
    body: "Pattern"
    separator: "Pattern" = ()


Node = str | Field | Branch | Loop
Pattern = tuple[Node, ...]


def render(pattern: Pattern, scope: Scope) -> str:
    return "".join(node if isinstance(node, str) else _render(node, scope) for node in pattern)


def _render(node: Field | Branch | Loop, scope: Scope) -> str:
    match node:
        case Field(expression, spelling):
            return spelling.spell(scope[expression]) if spelling else str(scope[expression])
        case Branch(condition, then, otherwise):
            return render(then if scope[condition] else otherwise, scope)
        case Loop(level, body, separator):
            items = (render(body, {**scope, **item}) for item in scope[level.name])
            return render(separator, scope).join(items)


def walk(pattern: Pattern) -> Iterator[Node]:
    for node in pattern:
        yield node
        if isinstance(node, Branch):
            yield from walk(node.then + node.otherwise)
        elif isinstance(node, Loop):
            yield from walk(node.body + node.separator)


def to_go(pattern: Pattern, level: Level) -> str:
    """Every action trims the space before it, and all text is quoted, so layout adds nothing."""
    used = [node.spelling for node in walk(pattern) if isinstance(node, Field) and node.spelling]
    spellings = dict.fromkeys([*used, *(called for own in used for called in own.calls)])
    subroutines = [_block(f"define {quote(own.name)}", own.go) for own in spellings]
    return "\n".join([_with_variables(level, _source(pattern)), *subroutines])


def _source(pattern: Pattern) -> str:
    lines = []
    for is_text, nodes in itertools.groupby(pattern, lambda node: isinstance(node, str)):
        if is_text:
            lines.append(_action(quote("".join(map(str, nodes)))))
        else:
            lines += [_node_source(node) for node in nodes if not isinstance(node, str)]
    return "\n".join(lines)


def _node_source(node: Field | Branch | Loop) -> str:
    match node:
        case Field(expression, spelling):
            call = spelling and f"template {quote(spelling.name)} ({expression})"
            return _action(call or expression)
        case Branch(condition, (Field(expression) as only,), ()) if expression == condition:
            return _node_source(only)
        case Branch(condition, (), otherwise):
            return _block(f"if not ({condition})", _source(otherwise))
        case Branch():
            return "\n".join([*_clauses("if", node), _action("end")])
        case Loop():
            return _loop_source(node)


def _clauses(keyword: str, branch: Branch) -> list[str]:
    lines = [_action(f"{keyword} {branch.condition}"), _indent(_source(branch.then))]
    match branch.otherwise:
        case (Branch() as following,) if following.then:
            lines += _clauses("else if", following)
        case (_, *_):
            lines += [_action("else"), _indent(_source(branch.otherwise))]
    return lines


def _loop_source(loop: Loop) -> str:
    lines, body = [], _source(loop.body)
    if loop.separator:
        lines.append(_action("$follows := false"))
        separator = _block("if $follows", _source(loop.separator))
        body = "\n".join([separator, _action("$follows = true"), body])
    body = _with_variables(loop.level, body)
    for line in loop.level.go.splitlines():
        is_body = line.strip() == "BODY"
        lines.append(textwrap.indent(body, line.removesuffix("BODY")) if is_body else line)
    return "\n".join(lines)


def _with_variables(level: Level, source: str) -> str:
    for name, declaration in reversed(list(level.variables.items())):
        if re.search(rf"{re.escape(name)}\b", source):
            source = f"{declaration}\n{source}"
    return source


def _block(opening: str, body: str) -> str:
    return "\n".join([_action(opening), _indent(body), _action("end")])


def _indent(source: str) -> str:
    return textwrap.indent(source, "  ")


def _action(text: str) -> str:
    return "{{- " + text + " }}"
