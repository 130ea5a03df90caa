"""The processes of a run: one, or those that torchrun or `accelerate launch` started."""

import atexit
import io
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from bitlathe._engine.device import choose_device
from bitlathe.errors import BitlatheError, ProcessError, RecipeError

Value = TypeVar("Value")

# The others wait this long while one process downloads or verifies. A dead one is noticed sooner.
_PATIENCE = timedelta(hours=2)


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    neighbours: int = 1
    """The processes on this machine, which share its memory."""

    @classmethod
    def join(cls, device: str | None) -> Self:
        chosen = choose_device(device)
        if int(os.environ.get("WORLD_SIZE", 1)) == 1:
            return cls(chosen)
        if chosen.index is not None:
            raise RecipeError(f"Each process takes its own device: pass --device {chosen.type}.")
        from accelerate import PartialState

        is_ours = not dist.is_initialized()
        with _reaching_others():
            state = PartialState(cpu=chosen.type == "cpu", timeout=_PATIENCE)
        # NCCL's teardown can wait for the others, and would turn one process's error into a hang.
        if is_ours and chosen.type == "cpu":
            atexit.register(state.destroy_process_group)
        own = chosen if chosen.type == "cpu" else state.device
        neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        return cls(own, state.process_index, state.num_processes, neighbours)

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def share(self, items: Sequence[Value]) -> list[Value]:
        return list(items[self.rank :: self.size])

    def on_leader(self, action: Callable[[], Value]) -> Value:
        """Run `action` in the first process alone. All get its result, or its error."""
        if self.size == 1:
            return action()
        try:
            result = action() if self.is_leader else None
        except Exception as error:
            kind = type(error) if isinstance(error, BitlatheError) else ProcessError
            self._broadcast((None, kind(str(error))))
            raise
        result, failure = self._broadcast((result, None))
        if failure:
            raise failure
        return result

    def gather(self, value: Value) -> list[Value]:
        """Every process's value, in the order of their ranks."""
        if self.size == 1:
            return [value]
        blobs: list[Any] = [None] * self.size
        with _reaching_others():
            dist.all_gather_object(blobs, _dumped(value))
        return [value if n == self.rank else self._loaded(blob) for n, blob in enumerate(blobs)]

    def add_up(self, tables: Sequence[dict[str, Tensor]], maxima: Collection[str] = ()) -> None:
        """Sum each table's tensors over the processes, in place. A missing one counts as zeros.

        Of those named in `maxima`, the largest is taken instead.
        """
        if self.size == 1:
            return
        own = [{name: (t.shape, t.dtype) for name, t in table.items()} for table in tables]
        for table, kinds in zip(tables, zip(*self.gather(own), strict=True), strict=True):
            for name, (shape, dtype) in sorted({k: v for o in kinds for k, v in o.items()}.items()):
                if name not in table:
                    table[name] = torch.zeros(shape, dtype=dtype, device=self.device)
                total = table[name].to(self.device).contiguous()
                with _reaching_others():
                    dist.all_reduce(
                        total, dist.ReduceOp.MAX if name in maxima else dist.ReduceOp.SUM
                    )
                table[name] = total.to(table[name].device)

    def join_rows(self, rows: Tensor | None) -> tuple[Tensor, slice]:
        """All processes' rows as one matrix, and where this one's are. One may have none."""
        shapes = self.gather(None if rows is None else tuple(rows.shape))
        counts = [shape[0] if shape else 0 for shape in shapes]
        padded = torch.zeros(max(filter(None, shapes)), device=self.device)
        if rows is not None:
            padded[: len(rows)] = rows
        parts = [torch.empty_like(padded) for _ in counts]
        with _reaching_others():
            dist.all_gather(parts, padded)
        start = sum(counts[: self.rank])
        joined = torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])
        return joined, slice(start, start + counts[self.rank])

    def _broadcast(self, value: Any) -> Any:
        blobs = [_dumped(value) if self.is_leader else None]
        with _reaching_others():
            dist.broadcast_object_list(blobs)
        return value if self.is_leader else self._loaded(blobs[0])

    def _loaded(self, blob: Any) -> Any:
        def place(storage: Any, location: str) -> Any:
            return storage if location == "cpu" else storage.to(device=self.device)

        # The sender is another process of this very job.
        return torch.load(io.BytesIO(blob), map_location=place, weights_only=False)


@dataclass(frozen=True)
class Machine:
    """Where one process computes, and where it keeps activations."""

    world: World
    memory: int
    spill: Path
    """The folder for activations that do not fit in `memory`."""
    device_room: int = 0
    """The bytes of the accelerator that they may take."""
    cpu_bfloat16: bool = False
    """Whether a CPU multiplies by the layers' weights in bfloat16."""
    exact: bool = False
    """Whether products stay in float32 on every device, as a score needs."""


def _dumped(value: Any) -> bytes:
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


@contextmanager
def _reaching_others() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise ProcessError(
            f"Another process of this run has ended or cannot be reached ({reason:.200}): run the "
            "same command to resume, with any number of processes."
        ) from error
