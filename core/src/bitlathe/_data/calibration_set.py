"""A run's calibration sequences: the user's, blended with built-in ones against overfitting."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from bitlathe._data.batches import Batch, Encoder, count_tokens
from bitlathe.contracts import DataSource, Recipe


@dataclass(frozen=True)
class CalibrationSet:
    own: Sequence[Batch] = ()
    """From the run's data, which may be the built-in corpus itself."""
    general: Sequence[Batch] = ()
    """From the corpus, beside a data set."""
    unseen: Iterator[Batch] | None = None
    """The rest of the user's data."""
    share_aside: float = 0

    @property
    def sequences(self) -> list[Batch]:
        """Mixed evenly, since a size budget is measured on the first few alone."""
        placed = [
            ((number + 0.5) / len(part), sequence)
            for part in (self.own, self.general)
            for number, sequence in enumerate(part)
        ]
        return [sequence for _, sequence in sorted(placed, key=lambda pair: pair[0])]

    @property
    def for_blocks(self) -> list[Batch]:
        """Without those kept aside. The result fits all others too well to be tested on them."""
        sequences = self.sequences
        aside = math.ceil(self.share_aside * len(sequences)) if len(sequences) > 1 else 0
        return sequences[: len(sequences) - aside]

    def some(self, count: int) -> list[Batch]:
        """From all over the data, and the same ones every time."""
        sequences = self.for_blocks
        return random.Random(0).sample(sequences, min(count, len(sequences)))


def own_count(recipe: Recipe) -> int:
    """How many of the sequences come from the recipe's data, if it has that many."""
    total = recipe.nsamples or 0
    return max(total - round((recipe.blend or 0) * total), 1)


def read_calibration_set(
    data: DataSource, recipe: Recipe, encoder: Encoder, notice: Callable[[str], None]
) -> CalibrationSet:
    assert recipe.nsamples and recipe.seqlen
    sequences = encoder.sequences(data, recipe.seqlen)
    own = list(islice(sequences, own_count(recipe)))
    # With a blend, the corpus also makes up for data that is too short.
    missing = recipe.nsamples - len(own) if recipe.blend else 0
    general = list(islice(encoder.sequences(DataSource(), recipe.seqlen), missing))
    amounts = [
        f"{count_tokens(part):,} tokens in {len(part)} sequences of {source}"
        for part, source in ((own, data), (general, DataSource()))
        if part
    ]
    notice(f"Calibrating on {', and '.join(amounts)}.")
    if len(own + general) < recipe.nsamples:
        notice(
            f"That is all there is, and less than the {recipe.nsamples} x {recipe.seqlen} asked "
            "for. More text would give a better result."
        )
    return CalibrationSet(own, general, None if data.source is None else sequences)
