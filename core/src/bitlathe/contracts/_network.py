"""What a step that tunes the finished model sees of it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from bitlathe.contracts._weights import Scheme


@dataclass(frozen=True)
class Floats:
    """What a checkpoint stores of one block beside the codes, or the gradients in that.

    The tensors are float32, on the CPU.
    """

    scales: dict[str, Tensor]
    """[out, groups], by layer."""
    offsets: dict[str, Tensor]
    """Likewise, for the layers whose number type has them."""
    vectors: dict[str, Tensor]
    """Norm weights and biases, by parameter. The last block's include the final norm's."""


class Network(ABC):
    """The whole model. One block is in memory at a time, and a new walk ends the one before.

    `floats` takes a block's name, and selects the quantized model with those values. They are
    first rounded to what the format can store. Every process must give the same ones.
    """

    blocks: Sequence[str]
    schemes: Mapping[str, Scheme]
    """By layer."""
    sequence_count: int
    """Calibration sequences go by their numbers. Number n belongs to process n % `processes`."""
    kept_aside: int
    """How many of the last ones no algorithm has seen, as the step's manifest asks."""
    processes: int
    seed: int
    folder: Path
    """An empty folder of this process's own, for what does not fit in memory."""
    progress: int
    """As last passed to `keep`, also by an earlier attempt at this run. At first it is 0."""

    @abstractmethod
    def floats(self, block: str) -> Floats:
        """As last kept, or else as the algorithm left them."""

    @abstractmethod
    def forward(
        self, sequences: Sequence[int], floats: Callable[[str], Floats] | None = None
    ) -> Iterator[tuple[int, Tensor]]:
        """The number and the logits [tokens, vocabulary] of each that belongs to this process.

        Without `floats`, they are the source model's.
        """

    @abstractmethod
    def backward(
        self,
        loss: Callable[[int, Tensor], Tensor],
        sequences: Sequence[int],
        floats: Callable[[str], Floats],
    ) -> Iterator[tuple[str, Floats]]:
        """Each block from the last to the first, and the gradients of `loss(number, logits)`.

        They are summed over the sequences, the processes, and the rows that share a scale.
        """

    @abstractmethod
    def keep(self, floats: Callable[[str], Floats], progress: int) -> None:
        """Make these the model's values. A run that is killed goes on from here."""

    @abstractmethod
    def note(self, message: str) -> None:
        """Tell the user of progress, or of a fallback."""

    @abstractmethod
    def total(self, value: float) -> float:
        """The sum over the processes. Branch on such a total, so that they stay in step."""
