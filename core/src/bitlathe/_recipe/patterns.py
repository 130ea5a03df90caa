"""Find the layers that a rule matches."""

import time
from collections import defaultdict
from collections.abc import Iterable
from difflib import get_close_matches

import regex

from bitlathe.contracts import LayerSpec, Layout, Rule
from bitlathe.errors import RecipeError

MAX_PATTERN_LENGTH = 10_000
MAX_REPEATS = 1_000
MAX_SECONDS_PER_PATTERN = 2.0
MAX_SECONDS_IN_ALL = 60.0


class LayerIndex:
    """The layers by every spelling of their names."""

    def __init__(self, layout: Layout) -> None:
        self._layers = list(layout.layers.values())
        self._by_name: dict[str, LayerSpec] = {}
        self._unloaded = set(layout.unloaded)
        self._by_class = defaultdict(list)
        lists = [*layout.block_lists, *layout.block_list_aliases]
        for layer in self._layers:
            self._by_name |= dict.fromkeys(layer.spellings, layer)
            self._by_class[layer.kind].append(layer)
            if layer.block:
                ending = layer.name.removeprefix(lists[0])
                self._by_name |= {prefix + ending: layer for prefix in lists}
        self._deadline = time.monotonic() + MAX_SECONDS_IN_ALL

    def find(self, rule: Rule) -> list[LayerSpec]:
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
        return list(dict.fromkeys(self._search(text, rule.pattern)))

    def suggest(self, pattern: str) -> str | None:
        depth = pattern.count(".") + 1
        names = [name.split(".") for name in self._by_name]
        runs = {".".join(name[i : i + depth]) for name in names for i in range(len(name))}
        return next(iter(get_close_matches(pattern, sorted(runs), n=1)), None)

    def _search(self, expression: str, shown: str) -> Iterable[LayerSpec]:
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
        deadline = min(time.monotonic() + MAX_SECONDS_PER_PATTERN, self._deadline)
        try:
            search = regex.compile(expression).search
            return [
                layer
                for name, layer in self._by_name.items()
                if search(name, timeout=max(deadline - time.monotonic(), 1e-9))
            ]
        except TimeoutError:
            raise RecipeError(
                f"Matching {shown!r:.80} went past the limit of {MAX_SECONDS_PER_PATTERN:.0f} s "
                f"for a pattern, or {MAX_SECONDS_IN_ALL:.0f} s for all."
            ) from None
        except (regex.error, RecursionError, ValueError, KeyError, OverflowError) as error:
            raise RecipeError(f"The pattern {shown!r:.80} is not a valid regex: {error}.") from None


def _segments_regex(pattern: str) -> str:
    """Whole dotted segments, in which * stands for any characters but a dot."""
    body = "[^.]*".join(regex.escape(part) for part in pattern.split("*"))
    return rf"(?:^|\.){body}(?:\.|$)"
