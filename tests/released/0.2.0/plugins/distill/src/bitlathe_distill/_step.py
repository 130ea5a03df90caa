"""Tune against the source's next token, for as long as that helps on rows that are kept aside."""

import random
from collections.abc import Callable, Sequence

from bitlathe.contracts import Floats, Network, Plan
from bitlathe.errors import DataError, RecipeError
from bitlathe.hooks import hookimpl
from bitlathe_distill import DistillOptions
from bitlathe_distill._descent import Descent
from bitlathe_distill._teacher import Teacher

_UPDATES_PER_PASS = 64
# A pass that leaves more of the divergence than this is the last.
_WORTH_ANOTHER = 0.98


class Distill:
    def __init__(self, options: DistillOptions) -> None:
        self._options = options

    @hookimpl
    def bitlathe_remark(self, plan: Plan) -> None:
        if not any(spec.block for spec, _ in plan.quantized):
            raise RecipeError("distill tunes quantized blocks, and this plan has none.")
        if plan.recipe.nsamples == 1:
            raise RecipeError("distill keeps a sequence aside, so --nsamples must be 2 or more.")

    @hookimpl
    def bitlathe_tune_model(self, network: Network) -> None:
        passes, count = self._options.passes, network.sequence_count
        if not network.kept_aside:
            raise DataError("distill keeps a sequence aside, and the data fills only one.")
        if network.progress >= passes:
            return
        tuned_on = range(count - network.kept_aside)
        aside = range(len(tuned_on), count)
        network.note(f"Distilling on {len(tuned_on)} sequences, with {len(aside)} kept aside.")
        teacher = Teacher(network, self._options.top)
        lowest = _divergence(network, teacher, aside, network.floats)

        # Each pass starts afresh from what was kept, so a resumed run repeats exactly.
        while network.progress < passes:
            number = network.progress + 1
            trial = self._one_pass(network, teacher, tuned_on)
            found = _divergence(network, teacher, aside, trial.floats)
            if not found < lowest:  # which holds for NaN too
                network.note(f"Pass {number} did not help on the rows kept aside, and is dropped.")
                return
            gain = 1 - found / lowest
            network.keep(trial.floats, number if found < _WORTH_ANOTHER * lowest else passes)
            network.note(f"Pass {number} lowered the KL on the rows kept aside by {gain:.1%}.")
            lowest = found

    def _one_pass(self, network: Network, teacher: Teacher, sequences: range) -> Descent:
        size = self._options.batch or max(len(sequences) // _UPDATES_PER_PASS, network.processes)
        # Neighbours belong to different processes, so they stay together.
        batches = [sequences[start : start + size] for start in range(0, len(sequences), size)]
        random.Random(network.seed + network.progress).shuffle(batches)
        descent = Descent(network, self._options.lr)
        for number, batch in enumerate(batches):
            pace = (1 - number / len(batches)) / (network.progress + 1)
            for block, gradients in network.backward(teacher.loss, batch, descent.floats):
                descent.update(block, gradients, pace)
            if number % 10 == 9:
                network.note(f"Pass {network.progress + 1}: update {number + 1} of {len(batches)}.")
        return descent


def _divergence(
    network: Network, teacher: Teacher, sequences: Sequence[int], floats: Callable[[str], Floats]
) -> float:
    own = sum(teacher.divergence(*pair) for pair in network.forward(sequences, floats))
    return network.total(own)
