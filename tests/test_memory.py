"""What stays in memory. Peaks of whole processes are measured by benchmarks/scaling.py."""

import gc

import pytest
import tiny
import torch
from outputs import files

from bitlathe.hooks import hookimpl


class Census:
    """After each block: the bytes of all live tensors, and the files that were spilled."""

    def __init__(self, output):
        self.live, self.spilled, self._output = [], [], output

    @hookimpl
    def bitlathe_block_finished(self):
        found = [o for o in gc.get_objects() if type(o) is torch.Tensor and not o.is_meta]
        storages = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in found}
        self.live.append(sum(storages.values()))
        self.spilled.append(len(list(self._output.glob(".bitlathe-work/activations/*"))))


@pytest.mark.parametrize(
    "options", [{"algo": "gptq"}, {"algo": "autoround", "iters": 1, "warm_start": True}], ids=str
)
def test_nothing_piles_up_with_depth(options, saved, run, tmp_path):
    census = Census(tmp_path / "out")
    gc.collect()
    gc.disable()  # what waits for the cycle collector counts as piled up
    try:
        run(saved(num_hidden_layers=5), tmp_path / "out", listeners=[census], **options)
    finally:
        gc.enable()
    assert census.live[3] <= census.live[0]


def test_activations_past_the_budget_leave_memory(llama, run, tmp_path):
    live = {}
    for samples in (16, 160):
        census = Census(output := tmp_path / str(samples))
        rows = tiny.token_rows(samples)
        gc.collect()
        run(
            llama,
            output,
            algo="lathe",
            dataset=rows,
            nsamples=samples,
            batch_size=8,
            max_memory="200kB",
            listeners=[census],
        )
        live[samples] = census.live[0]
    assert census.spilled[0] > 40
    # Only the token ids grow: a fraction of one of the four copies of the hidden state.
    assert live[160] - live[16] < 0.15 * (160 - 16) * 48 * 64 * 4


@pytest.mark.parametrize("family", ["gpt2", "gemma3_text", "qwen3_moe"])
@pytest.mark.parametrize(
    "options", [{"algo": "gptq"}, {"algo": "autoround", "iters": 3, "warm_start": True}], ids=str
)
def test_the_budget_changes_no_byte(family, options, saved, run):
    expected = files(run(saved(family), **options).output)
    for budget in (0, "700kB"):
        assert files(run(saved(family), max_memory=budget, **options).output) == expected
