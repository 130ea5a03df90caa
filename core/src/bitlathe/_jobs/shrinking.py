"""Go on with less at a time when the accelerator runs out of memory."""

import gc
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import torch

from bitlathe._data.batches import Batch
from bitlathe._engine.world import Machine
from bitlathe._plugins.selection import is_out_of_memory
from bitlathe.errors import PluginError

Value = TypeVar("Value")
# Shorter sequences would say too little of the model, and save little beside a block's weights.
_SHORTEST = 32


def shrink_until_it_fits(
    work: Callable[[int, Machine], None],
    batch_size: int,
    machine: Machine,
    notice: Callable[[str], None],
) -> None:
    """`work` takes a batch size, and must go on from whatever an earlier call finished."""
    device = machine.world.device
    while True:
        try:
            return work(batch_size, machine)
        except Exception as error:
            is_least = batch_size == 1 and not machine.device_room
            if is_least or not _may_retry(error, machine):
                raise
        batch_size, machine = max(batch_size // 2, 1), replace(machine, device_room=0)
        notice(f"{device} ran out of memory. Going on in batches of {batch_size}, kept in RAM.")
        _release(device)


def shorten_until_it_fits(
    work: Callable[[list[Batch]], Value],
    sequences: list[Batch],
    machine: Machine,
    notice: Callable[[str], None],
) -> Value:
    """For a backward walk. It takes one sequence at a time, so only a shorter one saves memory."""
    device = machine.world.device
    length = max(batch["input_ids"].shape[1] for batch in sequences)
    while True:
        try:
            return work(sequences)
        except Exception as error:
            if length // 2 < _SHORTEST or not _may_retry(error, machine):
                raise
        length //= 2
        # A sequence with an image stays whole.
        sequences = [
            s if len(s) > 1 else {"input_ids": s["input_ids"][:, :length]} for s in sequences
        ]
        notice(f"{device} ran out of memory. Going on with {length} tokens of each sequence.")
        _release(device)


def _may_retry(error: Exception, machine: Machine) -> bool:
    cause = error.__cause__ if isinstance(error, PluginError) else error
    # One process cannot start again by itself, while the others wait for it.
    is_alone = machine.world.device.type != "cpu" and machine.world.size == 1
    return is_alone and cause is not None and is_out_of_memory(cause)


def _release(device: torch.device) -> None:
    gc.collect()  # the failed attempt's frames hold its tensors
    getattr(torch, device.type).empty_cache()
