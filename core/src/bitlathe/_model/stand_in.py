"""Files for a model that no folder holds, such as a merged LoRA or an object in memory."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from torch import Tensor

from bitlathe._model.files import Access, ModelFiles
from bitlathe.contracts import StoredTensors, TensorSpec


class StandIn(ModelFiles):
    """transformers reads configs from folders, so `fill` writes those to a temporary one."""

    def __init__(
        self, name: str, access: Access, tensors: StoredTensors, fill: Callable[[Path], None]
    ) -> None:
        self._temporary = tempfile.TemporaryDirectory()
        fill(Path(self._temporary.name))
        super().__init__(self._temporary.name, access)
        self.name, self.tensors, self._stored = name, tensors.specs(), tensors

    def specs(self) -> dict[str, TensorSpec]:
        return self.tensors

    def read(self, name: str) -> Tensor:
        return self._stored.read(name)

    def bytes_to_download(self) -> int:
        return 0
