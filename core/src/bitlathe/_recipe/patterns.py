"""Find the layers that a rule matches."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from typing import Generic, TypeVar

import regex

from bitlathe.contracts import LayerSpec, Layout, Rule
from bitlathe.errors import RecipeError

Named = TypeVar("Named")

MAX_PATTERN_LENGTH = 10_000
MAX_REPEATS = 1_000
MAX_SECONDS_PER_PATTERN = 2.0
MAX_SECONDS_IN_ALL = 60.0
_SECONDS_PER_NAME = 1e-4
# Lookarounds, possessive repeats, and whatever can match a line break or the end of a whole text.
_SEES_PAST_A_LINE = regex.compile(r"\(\?[^:]|[*+?}]\+|\[\^|\\[^d.\-_w]")


class NameIndex(Generic[Named]):
    """Searches names for a user's regex, within limits of size and time."""

    def __init__(self, by_name: Mapping[str, Named]) -> None:
        self._by_name = by_name
        self._lines = "".join(f"{name}\n" for name in by_name)
        # By the processor's clock, so that a busy machine refuses no recipe.
        self._deadline = time.process_time() + MAX_SECONDS_IN_ALL

    def search(self, expression: str, shown: str) -> list[Named]:
        repeats = 1
        for count in regex.findall(r"\{,?(\d{1,9})", expression):
            repeats *= max(int(count), 1)
        # Counted repeats are unrolled at compile time, where no timeout applies.
        if len(expression) > MAX_PATTERN_LENGTH or repeats > MAX_REPEATS:
            raise RecipeError(
                f"The pattern {shown!r:.80} is over the limit of {MAX_PATTERN_LENGTH} characters "
                f"or {MAX_REPEATS} counted repeats."
            )
        # To a search, a leading .* adds nothing but quadratic time.
        expression = regex.sub(r"^\.\*(?![?+*{])", "", expression)
        allowed = MAX_SECONDS_PER_PATTERN + _SECONDS_PER_NAME * len(self._by_name)
        deadline = min(time.process_time() + allowed, self._deadline)
        try:
            return [self._by_name[name] for name in self._matching(expression, deadline)]
        except TimeoutError:
            raise RecipeError(
                f"Matching {shown!r:.80} went past the limit of {allowed:.0f} s "
                f"for a pattern, or {MAX_SECONDS_IN_ALL:.0f} s for all."
            ) from None
        except (regex.error, RecursionError, ValueError, KeyError, OverflowError) as error:
            raise RecipeError(f"The pattern {shown!r:.80} is not a valid regex: {error}.") from None

    def _matching(self, expression: str, deadline: float) -> Iterator[str]:
        def left() -> float:
            return max(deadline - time.process_time(), 1e-9)

        if _SEES_PAST_A_LINE.search(expression):
            search = regex.compile(expression).search
            yield from (name for name in self._by_name if search(name, timeout=left()))
            return
        # One search through all names is far quicker than one for each.
        lines, position = self._lines, 0
        search = regex.compile(expression, regex.MULTILINE).search
        while position < len(lines) and (match := search(lines, position, timeout=left())):
            if match.start() == len(lines):
                return
            start = lines.rfind("\n", 0, match.start()) + 1
            position = lines.index("\n", start) + 1
            yield lines[start : position - 1]


class LayerIndex:
    """The layers by every spelling of their names."""

    def __init__(self, layout: Layout) -> None:
        self._layers = list(layout.layers.values())
        self._by_name: dict[str, LayerSpec] = {}
        self._unloaded = set(layout.unloaded)
        self._by_class = defaultdict(list)
        holders = {block.rpartition(".")[0] for block in layout.blocks}
        spellings = {
            name: [name, layout.disk_spelling(name), *layout.block_list_aliases] for name in holders
        }
        for layer in self._layers:
            self._by_name |= dict.fromkeys(layer.spellings, layer)
            self._by_class[layer.kind].append(layer)
            if layer.block:
                holder = layer.block.rpartition(".")[0]
                ending = layer.name.removeprefix(holder)
                self._by_name |= {prefix + ending: layer for prefix in spellings[holder]}
        self._names = NameIndex(self._by_name)

    def find(self, rule: Rule) -> list[LayerSpec]:
        excepted = {layer for other in rule.unless for layer in self.find(other)}
        return [layer for layer in self._find(rule) if layer not in excepted]

    def _find(self, rule: Rule) -> list[LayerSpec]:
        text = rule.pattern
        if rule.match == "class":
            # GPT-2's Conv1D is a Linear in all but name.
            return self._by_class[text] + (self._by_class["Conv1D"] if text == "Linear" else [])
        if rule.match in ("name", "name_or_regex") and text in self._by_name:
            return [self._by_name[text]]
        if rule.match == "name" or (rule.match == "name_or_regex" and text in self._unloaded):
            return []
        if rule.match == "segments":
            text = text[3:] if text.startswith("re:") else _segments_regex(text)
        return list(dict.fromkeys(self._names.search(text, rule.pattern)))

    def suggest(self, pattern: str) -> str | None:
        depth = pattern.count(".") + 1
        names = [name.split(".") for name in self._by_name]
        runs = {".".join(name[i : i + depth]) for name in names for i in range(len(name))}
        return next(iter(get_close_matches(pattern, sorted(runs), n=1)), None)


def _segments_regex(pattern: str) -> str:
    """Whole dotted segments, in which * stands for any characters but a dot."""
    body = "[^.]*".join(regex.escape(part) for part in pattern.split("*"))
    return rf"(?:^|\.){body}(?:\.|$)"
