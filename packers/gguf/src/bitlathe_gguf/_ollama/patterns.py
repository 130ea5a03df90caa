"""Turn prompts into patterns, and many patterns into one that branches."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from bitlathe_gguf._ollama.tree import Branch, Node, Pattern, Scope

TAG = re.compile(r"<[^<>\s]+>|\[+[^\[\]\s\"]+\]+")
# Text is compared in tags and words, so that no branch begins in the middle of one.
_ATOM = re.compile(rf"{TAG.pattern}|\w+|.", re.DOTALL)

Example = tuple[Scope, Pattern]
"""What a template printed in a scope."""


@dataclass(frozen=True)
class Candidate:
    """A node that may have printed this text."""

    text: str
    node: Node
    owner: int | None = None
    """The number of the item that it belongs to, if any."""


@dataclass(frozen=True)
class Located:
    """A prompt, with nodes in place of the text that they explain."""

    pattern: Pattern
    spans: dict[int, slice]
    """From each item's first node to its last."""

    def is_in_order(self) -> bool:
        spans = [self.spans[owner] for owner in sorted(self.spans)]
        return all(one.stop <= other.start for one, other in pairwise(spans))


def locate(prompt: str, candidates: Iterable[Candidate]) -> Located:
    """The longest candidate wins, and of two that are equal, the earlier."""
    pieces: list[str | Candidate] = [prompt]
    present = [candidate for candidate in candidates if candidate.text in prompt]
    for candidate in sorted(present, key=lambda candidate: -len(candidate.text)):
        pieces = [part for piece in pieces for part in _split(piece, candidate)]
    pattern: list[Node] = []
    spans: dict[int, slice] = {}
    for piece in pieces:
        if isinstance(piece, str):
            pattern += atoms(piece)
            continue
        if piece.owner is not None:
            start = spans[piece.owner].start if piece.owner in spans else len(pattern)
            spans[piece.owner] = slice(start, len(pattern) + 1)
        pattern.append(piece.node)
    return Located(tuple(pattern), spans)


def _split(piece: str | Candidate, candidate: Candidate) -> Sequence[str | Candidate]:
    if not isinstance(piece, str):
        return [piece]
    first, *others = piece.split(candidate.text)
    return [first, *(part for other in others for part in (candidate, other))]


def atoms(text: str) -> Pattern:
    return tuple(_ATOM.findall(text))


def common_prefix(patterns: Iterable[Pattern]) -> Pattern:
    prefix = []
    for nodes in zip(*set(patterns), strict=False):
        if any(node != nodes[0] for node in nodes):
            break
        prefix.append(nodes[0])
    return tuple(prefix)


def common_suffix(patterns: Iterable[Pattern]) -> Pattern:
    return common_prefix(pattern[::-1] for pattern in patterns)[::-1]


def without_ends(pattern: Pattern, prefix: Pattern, suffix: Pattern) -> Pattern:
    return pattern[len(prefix) : len(pattern) - len(suffix)]


def merge(examples: Iterable[Example], conditions: Sequence[str]) -> Pattern:
    """A decision tree. Of examples that no condition tells apart, it follows the first."""
    cases: dict[frozenset[str], Pattern] = {}
    for scope, pattern in examples:
        cases.setdefault(frozenset(name for name in conditions if scope[name]), pattern)
    return _decide(cases, conditions)


def _decide(cases: dict[frozenset[str], Pattern], conditions: Sequence[str]) -> Pattern:
    patterns = set(cases.values())
    if len(patterns) <= 1:
        return next(iter(patterns), ())
    prefix = common_prefix(patterns)
    suffix = common_suffix(pattern[len(prefix) :] for pattern in patterns)
    numbers = {pattern: number for number, pattern in enumerate(patterns)}
    labels = {holding: numbers[pattern] for holding, pattern in cases.items()}
    useful = [name for name in conditions if len({name in holding for holding in cases}) == 2]
    condition = min(useful, key=lambda name: _confusion(labels, name))

    def side(holds: bool) -> Pattern:
        own = {
            holding: without_ends(pattern, prefix, suffix)
            for holding, pattern in cases.items()
            if (condition in holding) == holds
        }
        return _decide(own, useful)

    return (*prefix, Branch(condition, side(True), side(False)), *suffix)


def _confusion(labels: dict[frozenset[str], int], condition: str) -> tuple[int, float]:
    """How many patterns the condition leaves on both sides, and if any, the Gini impurity."""
    sides = [
        Counter(label for holding, label in labels.items() if (condition in holding) == holds)
        for holds in (True, False)
    ]
    if not (shared := len(sides[0].keys() & sides[1].keys())):
        return 0, 0.0
    purity = sum(sum(n * n for n in side.values()) / side.total() for side in sides)
    return shared, round(len(labels) - purity, 6)
