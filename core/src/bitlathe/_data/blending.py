"""Calibrate partly on the built-in corpus, so that the result does not overfit the user's text."""

from collections.abc import Sequence

from bitlathe._data.batches import Batch
from bitlathe.contracts import Recipe


def own_count(recipe: Recipe) -> int:
    """How many of the sequences come from the recipe's data. The rest are the corpus's."""
    total = recipe.nsamples or 0
    return max(total - round((recipe.blend or 0) * total), 1)


def interleave(own: Sequence[Batch], general: Sequence[Batch]) -> list[Batch]:
    """Evenly, since a size budget is measured on the first few alone."""
    placed = [
        ((number + 0.5) / len(part), sequence)
        for part in (own, general)
        for number, sequence in enumerate(part)
    ]
    return [sequence for _, sequence in sorted(placed, key=lambda pair: pair[0])]
