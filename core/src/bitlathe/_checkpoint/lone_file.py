"""Open a checkpoint that is one file, which describes its own model."""

import tempfile
from collections.abc import Callable
from fnmatch import fnmatch
from pathlib import Path

from bitlathe import hooks
from bitlathe._checkpoint.folder import write_json
from bitlathe._model.files import Access, ModelFiles, copy_files
from bitlathe._model.side_files import side_files
from bitlathe._plugins.discovery import Catalog
from bitlathe._plugins.selection import Plugins
from bitlathe._recipe.record import RECORD_FILE, read_record
from bitlathe.contracts import StoredTensors
from bitlathe.errors import ModelError


class LoneFile(ModelFiles):
    """transformers reads configs from folders, so a temporary one stands in."""

    def __init__(self, path: Path, access: Access, catalog: Catalog) -> None:
        self._path = path.absolute()
        self._stand_in = tempfile.TemporaryDirectory()
        folder = Path(self._stand_in.name)
        write_json(folder / "config.json", _describe(path, catalog))
        # A file of ours that is still in its folder has a known source, and a tokenizer.
        record = read_record(path.parent)
        if record and path.name in record.files:
            present = [name for name in record.files if (path.parent / name).is_file()]
            names = [RECORD_FILE, *side_files(path.parent, present)]
            copy_files(path.parent, names, folder)
        super().__init__(folder, access)
        self.name = str(self._path)

    def open_container(
        self, name: str, pattern: str | None, opener: Callable[[Path], StoredTensors]
    ) -> None:
        self._open_only(str(self._path), opener)


def _describe(path: Path, catalog: Catalog) -> dict[str, object]:
    for packer in catalog.working("packer"):
        if fnmatch(path.name.lower(), packer.manifest.container_pattern or ""):
            config = Plugins([packer]).call(hooks.bitlathe_describe_container, path=path)
            if config:
                return config
    raise ModelError(f"No installed packer reads {path} by itself: pass the checkpoint's folder.")
