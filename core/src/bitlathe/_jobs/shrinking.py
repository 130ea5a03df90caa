"""Go on with smaller batches when the accelerator runs out of memory."""

import gc
from collections.abc import Callable
from dataclasses import replace

import torch

from bitlathe._engine.world import Machine
from bitlathe._plugins.selection import is_out_of_memory
from bitlathe.errors import PluginError


def shrink_until_it_fits(
    work: Callable[[int, Machine], None],
    batch_size: int,
    machine: Machine,
    notice: Callable[[str], None],
) -> None:
    """`work` takes a batch size, and must go on from whatever an earlier call finished."""
    device = machine.world.device
    # One process cannot start again by itself, while the others wait for it.
    may_retry = device.type != "cpu" and machine.world.size == 1
    while True:
        try:
            return work(batch_size, machine)
        except Exception as error:
            cause = error.__cause__ if isinstance(error, PluginError) else error
            is_least = batch_size == 1 and not machine.device_room
            if is_least or not (may_retry and cause and is_out_of_memory(cause)):
                raise
            del cause
        batch_size, machine = max(batch_size // 2, 1), replace(machine, device_room=0)
        notice(f"{device} ran out of memory. Going on in batches of {batch_size}, kept in RAM.")
        gc.collect()  # the failed attempt's frames hold its tensors
        getattr(torch, device.type).empty_cache()
