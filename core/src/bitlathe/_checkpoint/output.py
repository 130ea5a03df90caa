"""A run's checkpoints, one for each format, from empty files to verified and published folders."""

import shutil
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from bitlathe._checkpoint.folder import check_destination, require_disk_space, write_json
from bitlathe._checkpoint.packing import pack_layer, unpack_layer
from bitlathe._checkpoint.replacing import with_digests
from bitlathe._checkpoint.shards import Shards
from bitlathe._checkpoint.verify import verify_checkpoint
from bitlathe._checkpoint.workspace import BlockRecord, Workspace
from bitlathe._clock import Clock
from bitlathe._model.model import Model
from bitlathe._plan.contents import superseded_files
from bitlathe._plan.target import Target
from bitlathe._plugins.discovery import Catalog
from bitlathe._plugins.selection import Plugins
from bitlathe._recipe.places import remember
from bitlathe._recipe.record import RECORD_FILE, Provenance, Record, Report
from bitlathe._tensors import in_pieces, require_finite
from bitlathe._text import some
from bitlathe.contracts import Quality, QuantizedWeight, Recipe, Result, Rule
from bitlathe.errors import OutputError, PluginError


class Output(ExitStack):
    """Of several processes, only the first may touch the disk through it."""

    def __init__(
        self,
        folder: Path,
        overwrite: bool,
        model: Model,
        targets: Sequence[Target],
        plugins: Plugins,
        catalog: Catalog,
        inputs: Sequence[Path] = (),
    ) -> None:
        super().__init__()
        self.targets, self._folder, self._model, self._plugins = targets, folder, model, plugins
        configs = {name for p in catalog.working("packer") for name in p.manifest.config_files}
        self._workspace = Workspace(folder, overwrite, configs, inputs)
        self.spill = self._workspace.spill
        self._shards: list[Shards] = []
        self._unused = set(model.conversion.unused)
        listeners = [p for p in plugins.selected if p.kind == "listener"]
        self._added = [name for listener in listeners for name in listener.manifest.files]
        self._timed = [name for listener in listeners for name in listener.manifest.timed_files]
        self._superseded = {*superseded_files(model.files, catalog), *self._added}
        self._qualities: dict[str, Quality] = {}

    @property
    def _side_files(self) -> list[str]:
        return [name for name in self._model.files.side_files() if name not in self._superseded]

    def claim(self) -> None:
        for target in self.targets:
            check_destination(self._folder / target.subfolder, self._model.files.folder)
        if len(self.targets) > 1 and (self._folder / "config.json").exists():
            raise OutputError(
                f"{self._folder} holds a model, and several formats go in subfolders beside it: "
                "choose another folder."
            )
        self.enter_context(self._workspace)
        for target in self.targets:
            self._workspace.check_names(target.subfolder, self._file_names(target))

    def announce(self) -> None:
        files = self._model.files
        told = len(files.notes)
        files.download(weights=False)
        for target in self.targets:
            target.plugins.call("run_started", plan=target.plan)
        for note in files.notes[told:]:
            self._plugins.notice(note)

    def require_space(self, spilled: int = 0) -> None:
        # A container is written from safetensors files, so for a while there are both.
        sizes = [
            t.plan.output_bytes * (1 + bool(t.packer.manifest.container)) for t in self.targets
        ]
        require_disk_space(
            self._workspace.folder, spilled + (0 if self._workspace.finished else sum(sizes))
        )

    def begin(self, recipe: Recipe, provenance: Provenance) -> list[Rule]:
        """Returns the rules that an earlier attempt's allocator chose, if any."""
        allocation = self._workspace.begin(recipe, provenance)
        if changes := self._workspace.tolerated_changes(provenance):
            self._plugins.notice(
                f"The finished blocks differ in {' and '.join(changes)}, so the result will not "
                "match an unbroken run byte for byte."
            )
        return allocation

    def lay_out(self, allocation: list[Rule]) -> tuple[list[str], bool]:
        """Returns the finished blocks, and whether only the move into place is left."""
        workspace = self._workspace
        for target in self.targets:
            parent = workspace.scratch if target.packer.manifest.container else workspace.staged
            self._shards.append(Shards(parent / target.subfolder, target.tensors))
        workspace.prepare(self._shards, allocation)
        for name in [] if workspace.is_whole else self._damaged_blocks():
            del workspace.finished[name]
            self._plugins.notice(f"The working files of {name} are damaged, so it is done again.")
        return list(workspace.finished), workspace.is_whole

    def write(
        self,
        unit: str | None,
        weights: Mapping[str, QuantizedWeight],
        adjusted: Mapping[str, Tensor] | None = None,
    ) -> None:
        """Write all of a unit's tensors: the packed ones, and those that come from the source."""
        for target, shards in zip(self.targets, self._shards, strict=True):
            contents = target.units[unit]
            for layer in contents.packed:
                shards.write_all(pack_layer(target, layer, weights[layer.spec.name]))
            for name in contents.copied:
                self._copy(name, shards)
            shards.write_all(adjusted or {})
            wholes = self._model.read({slot.parameter for slot in contents.extracted.values()})
            for name, slot in contents.extracted.items():
                part = slot.view(wholes[slot.parameter])
                shards.write(name, part.to(contents.tensors[name].dtype))

    def read(
        self, unit: str, vectors: list[str]
    ) -> tuple[dict[str, QuantizedWeight], dict[str, Tensor]]:
        target, shards, weights = self.targets[0], self._shards[0], {}
        for layer in target.units[unit].packed:
            tensors = {key: shards.read(f"{layer.stored_name}.{key}") for key in layer.tensors}
            weights[layer.spec.name] = unpack_layer(target, layer, tensors)
        return weights, {name: shards.read(self._model.layout.sources[name][0]) for name in vectors}

    def finish_block(self, name: str, record: BlockRecord) -> None:
        self._model.files.require_unchanged()
        for shards in self._shards:
            shards.sync()
        units = [unit for unit in self.targets[0].units if unit]
        number = units.index(name) if name in units else 0
        checked = record.model_copy(update={"checksum": self._checksum(name)})
        self._workspace.finish_block(number, name, checked)

    def _checksum(self, name: str) -> int:
        """A conversion has a single record, which covers every tensor."""
        checksum = 0
        for target, shards in zip(self.targets, self._shards, strict=True):
            tensors = target.units[name].tensors if name in target.units else target.tensors
            checksum = shards.checksum(tensors, checksum)
        return checksum

    def _damaged_blocks(self) -> list[str]:
        checksums = {name: record.checksum for name, record in self._workspace.finished.items()}
        return [n for n, own in checksums.items() if own is not None and own != self._checksum(n)]

    def complete(
        self, provenance: Provenance, clock: Clock, trust_remote_code: bool, disabled: Sequence[str]
    ) -> BlockRecord:
        """Add everything but the weights, verify and publish. Returns all blocks' records."""
        workspace = self._workspace
        clock.lap(None)
        if not workspace.is_whole:
            if damaged := self._damaged_blocks():
                raise OutputError(
                    f"The working files of {some(damaged)} have changed on disk: run the same "
                    "command, which does them again."
                )
            self._remember_places(provenance)
            for target, shards in zip(self.targets, self._shards, strict=True):
                folder = workspace.staged / target.subfolder
                self._fill(target, shards, folder, provenance)
                if problems := verify_checkpoint(folder, trust_remote_code, disabled).problems:
                    raise PluginError(
                        f"The {target.packer} wrote a faulty checkpoint: {' '.join(problems)}"
                    )
            self._model.files.require_unchanged()
            clock.lap("verify")
            for target in self.targets:
                folder = workspace.staged / target.subfolder
                replies = self._plugins.call(
                    "checkpoint_staged",
                    result=self._result(target, provenance, self._summary(clock.seconds)),
                    folder=folder,
                    trust_remote_code=trust_remote_code,
                    disabled=list(disabled),
                )
                for reply in replies:
                    if isinstance(reply, Quality):
                        self._qualities[target.packer.name] = reply
                record = with_digests(self._record(target, provenance), folder, self._timed)
                write_json(folder / RECORD_FILE, record.model_dump(mode="json"))
        summary = self._summary(clock.seconds)
        for notice in workspace.publish([target.subfolder for target in self.targets]):
            self._plugins.notice(notice)
        return summary

    def conclude(self, provenance: Provenance, summary: BlockRecord) -> Result:
        for message, layers in summary.notes.items():
            self._plugins.notice(f"{some(layers)}: {message}.")
        first, *others = (self._result(target, provenance, summary) for target in self.targets)
        result = replace(first, others=tuple(others))
        self._plugins.call("run_finished", result=result)
        return result

    def _remember_places(self, provenance: Provenance) -> None:
        try:
            remember(provenance.source, provenance.revision)
            remember(self.targets[0].plan.recipe.dataset, provenance.data_digest)
        except OSError as error:
            self._plugins.notice(
                f"The cache cannot be written ({error.strerror}), so `eval` will need --source."
            )

    def _file_names(self, target: Target) -> list[str]:
        manifest = target.packer.manifest
        own = [*manifest.config_files, *filter(None, [manifest.container])]
        return [*self._side_files, *self._added, *own, RECORD_FILE, "config.json"]

    def _copy(self, name: str, shards: Shards) -> None:
        """Copy byte for byte, a piece at a time."""
        model = self._model
        for start, piece in in_pieces(model.source.read, name):
            if name not in self._unused:
                require_finite(piece, f"The tensor {name} of {model.files.name}")
            shards.write(name, piece, start)

    def _fill(self, target: Target, shards: Shards, folder: Path, provenance: Provenance) -> None:
        files, plan, manifest = self._model.files, target.plan, target.packer.manifest
        folder.mkdir(parents=True, exist_ok=True)
        if manifest.container:
            path = folder / manifest.container
            target.plugins.call("write_container", plan=plan, tensors=shards, path=path)
        for name in self._side_files:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(files.folder / name, folder / name)
        documents: dict[str, Any] = dict.fromkeys(manifest.config_files, target.config)
        documents[RECORD_FILE] = self._record(target, provenance).model_dump(mode="json")
        config = _without_paths(files.config)
        documents["config.json"] = {**config, "quantization_config": target.config}
        for name, document in documents.items():
            write_json(folder / name, document)

    def _record(self, target: Target, provenance: Provenance) -> Record:
        plan, summary = target.plan, self._summary({})
        report = Report(
            quantized_share=plan.quantized_share,
            bits_per_weight=plan.bits_per_weight,
            tokens_per_expert=summary.tokens_per_expert,
            notes=summary.notes,
        )
        names = self._file_names(target)
        record = Record(recipe=plan.recipe, provenance=provenance, report=report, files=names)
        return record.without_paths()

    def _summary(self, seconds: Mapping[str, float]) -> BlockRecord:
        finished = self._workspace.finished
        order = {unit: number for number, unit in enumerate(self.targets[0].units)}
        records = [finished[name] for name in sorted(finished, key=lambda n: order.get(n, 0))]
        notes: dict[str, list[str]] = defaultdict(list)
        times: Counter[str] = Counter(seconds)
        for record in records:
            times.update(record.seconds)
            for message, layers in record.notes.items():
                notes[message] += layers
        return BlockRecord(
            notes=notes,
            tokens_per_expert={k: v for r in records for k, v in r.tokens_per_expert.items()},
            weight_errors={k: v for r in records for k, v in r.weight_errors.items()},
            seconds=dict(times),
        )

    def _result(self, target: Target, provenance: Provenance, summary: BlockRecord) -> Result:
        return Result(
            output=self._folder / target.subfolder,
            plan=target.plan,
            format=target.packer.name,
            source=_located_source(provenance),
            quality=self._qualities.get(target.packer.name),
            calibration_tokens=0 if provenance.converted_from else provenance.calibration_tokens,
            **summary.model_dump(exclude={"checksum"}),
        )


def _located_source(provenance: Provenance) -> str | None:
    if not provenance.is_folder:
        return provenance.source
    return next((str(folder.resolve()) for folder in provenance.source_folders()), None)


def _without_paths(config: Mapping[str, Any]) -> dict[str, Any]:
    """transformers 4 saved the folder that a model was loaded from."""
    return {
        key: _without_paths(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not (key == "_name_or_path" and Path(str(value)).is_absolute())
    }
