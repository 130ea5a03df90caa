"""The nodes that may have printed a value."""

from collections.abc import Iterator, Sequence

from bitlathe_gguf._ollama.patterns import Candidate
from bitlathe_gguf._ollama.probes import MARK
from bitlathe_gguf._ollama.spellings import JSONS, TRIMS
from bitlathe_gguf._ollama.tree import Field, Node, Scope, render


def verbatim(*expressions: str) -> list[Field]:
    return [Field(expression) for expression in expressions]


def text(*expressions: str) -> list[Field]:
    return [Field(expression, trim) for expression in expressions for trim in (None, *TRIMS)]


def encoded(*expressions: str) -> list[Field]:
    """For expressions that give JSON."""
    return [Field(expression, spelling) for expression in expressions for spelling in JSONS]


def candidates(nodes: Sequence[Node], scope: Scope, owner: int | None) -> Iterator[Candidate]:
    """Only those that print a marker, as any other text could be the template's own."""
    for node in nodes:
        if MARK in (printed := render((node,), scope)):
            yield Candidate(printed, node, owner)
