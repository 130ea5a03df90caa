"""Turn blocks' results into verified checkpoints, one for each format, for quantize and convert."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, Self

import torch

from bitlathe import hooks
from bitlathe._checkpoint.blocks import StoredBlocks
from bitlathe._checkpoint.end_tokens import mend_end_tokens
from bitlathe._checkpoint.folder import check_destination, require_disk_space
from bitlathe._checkpoint.journal import TuningFile
from bitlathe._checkpoint.reader import Checkpoint
from bitlathe._checkpoint.replacing import with_digests
from bitlathe._checkpoint.ruin import explain_ruin
from bitlathe._checkpoint.summary import Summary
from bitlathe._checkpoint.verify import inspect
from bitlathe._checkpoint.workspace import Workspace
from bitlathe._model.model import Model
from bitlathe._plan.blocks import BlockResult, TuningJournal
from bitlathe._plan.contents import superseded_files
from bitlathe._plan.target import Target
from bitlathe._plugins.discovery import Catalog
from bitlathe._recipe.places import remember
from bitlathe._recipe.record import RECORD_FILE, Provenance
from bitlathe._support.clock import Clock
from bitlathe._support.text import some
from bitlathe.contracts import Quality, QuantizedWeight, Result, Rule
from bitlathe.errors import OutputError, PluginError, RecipeError

OnLeader = Callable[[Callable[[], Any]], Any]
"""Runs an action in the one process that may touch the disk, and gives all of them its result."""
Score = Callable[..., Quality]
"""Scores the checkpoint in a folder, on so many sequences, and if given of that length."""


@dataclass(frozen=True)
class Destination:
    folder: Path
    overwrite: bool
    inputs: Sequence[Path] = ()
    """The user's files that the run reads, and so must never delete."""
    force: bool = False
    """Whether even a ruined result is published."""


class Writer:
    """Enter it, then `begin`, `lay_out`, `add` each block, and `publish`."""

    def __init__(
        self,
        destination: Destination,
        model: Model,
        targets: Sequence[Target],
        on_leader: OnLeader = lambda action: action(),
    ) -> None:
        self._folder, self._model, self._targets = destination.folder, model, targets
        self._on_leader, self._plugins = on_leader, targets[0].plugins
        self._force, self._mended = destination.force, mend_end_tokens(model)
        self._units = [unit for unit in targets[0].units if unit]
        catalog = Catalog()
        configs = {name for p in catalog.working("packer") for name in p.manifest.config_files}
        self._workspace = Workspace(
            self._folder, destination.overwrite, configs, destination.inputs
        )
        self.spill = self._workspace.spill
        listeners = [plugin.manifest for plugin in self._plugins.of_kind("listener")]
        self._added = [name for listener in listeners for name in listener.files]
        self._timed = [name for listener in listeners for name in listener.timed_files]
        self._superseded = {*superseded_files(model.files, catalog), *self._added}
        self._unannounced: list[str] = []
        self._is_writing = False
        self._exits = ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as exits:
            self._on_leader(partial(self._claim, exits))
            self._announce()
            self._exits = exits.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._exits.close()

    def require_space(self, spilled: int = 0) -> None:
        # A container is written from safetensors files, so for a while there are both.
        sizes = [
            t.plan.output_bytes * (2 if t.packer.manifest.container else 1) for t in self._targets
        ]
        needed = spilled + (0 if self._workspace.finished else sum(sizes))
        self._on_leader(partial(require_disk_space, self._workspace.folder, needed))

    def begin(self, provenance: Provenance) -> list[Rule]:
        """Take up an earlier attempt at this run, if any. Returns what its allocator chose."""
        self._provenance = provenance
        recipe = self._targets[0].plan.recipe
        allocation: list[Rule] = self._on_leader(partial(self._workspace.begin, recipe, provenance))
        if changes := self._workspace.tolerated_changes(provenance):
            self._plugins.notice(
                f"The finished blocks differ in {' and '.join(changes)}, so the result will not "
                "match an unbroken run byte for byte."
            )
        return allocation

    def is_resuming(self) -> bool:
        return bool(self._on_leader(lambda: self._workspace.has_progress))

    def lay_out(self, targets: Sequence[Target], allocation: list[Rule]) -> None:
        """Create the files for the final schemes."""
        self._targets = targets
        self._blocks = StoredBlocks(self._workspace, self._model, targets)
        finished = self._on_leader(partial(self._lay_out, allocation))
        if finished:
            self._plugins.notice(f"Resuming after {len(finished)} finished blocks.")
        self._unannounced = list(self._units)
        self._announce_resumed(before=next((u for u in self._units if u not in finished), None))

    def finished(self) -> Mapping[str, BlockResult]:
        """The blocks that are on disk, read on demand."""
        self._wait()
        workspace = self._workspace
        names = self._on_leader(
            lambda: self._units if workspace.is_whole else [*workspace.finished]
        )
        return self._stored(names)

    def add(self, result: BlockResult) -> None:
        """Where an accelerator computes, the block is packed and written beside the next one."""
        self._wait()
        self._announce_resumed(before=result.name)
        if self._targets[0].plan.device.type == "cpu":
            self._on_leader(partial(self._blocks.write, result))
            self._announce_block(resumed=False)
        else:
            self._on_leader(partial(self._start_writing, result))
            self._is_writing = True

    def tune(self, tune: Callable[[Mapping[str, BlockResult], TuningJournal], None]) -> None:
        """Store what `tune` leaves in the journal, unless that has been done."""
        self._wait()
        self._announce_resumed(before=None)
        if self._on_leader(lambda: self._workspace.is_whole):
            return
        # The blocks change only afterwards, since tuning cannot go on from half-changed ones.
        tune(self._stored(self._units), TuningFile(self._workspace.tuning, self._on_leader))
        self._on_leader(self._blocks.store_tuned)

    def publish(self, seconds: Mapping[str, float], score: Score) -> Result:
        """Verify the checkpoints, and move them into place. `seconds` is the time before them."""
        self._wait()
        self._announce_resumed(before=None)
        summary: Summary = self._on_leader(partial(self._complete, seconds, score))
        self._exits.close()
        for message, layers in summary.blocks.notes.items():
            self._plugins.notice(f"{some(layers)}: {message}.")
        first, *others = (summary.result(target, self._folder) for target in self._targets)
        result = replace(first, others=tuple(others))
        self._plugins.collect(hooks.bitlathe_run_finished, result=result)
        return result

    def _start_writing(self, result: BlockResult) -> None:
        """The thread gets nothing that lies on the device, which the next block needs."""
        weights = {name: _start_fetching(weight) for name, weight in result.weights.items()}
        stored = {n for own in self._blocks.stagings for n in own.float_parameters(result.name)}
        floats = {name: own.cpu() for name, own in result.floats.items() if name in stored}
        torch.accelerator.synchronize(self._targets[0].plan.device)
        write = torch.no_grad()(self._blocks.write)
        self._written = self._thread.submit(write, replace(result, weights=weights, floats=floats))

    def _wait(self) -> None:
        if self._is_writing:
            self._is_writing = False
            self._on_leader(lambda: self._written.result())
            self._announce_block(resumed=False)

    def _claim(self, exits: ExitStack) -> None:
        for target, source in product(self._targets, self._model.files.own_folders):
            check_destination(self._folder / target.subfolder, source)
        if len(self._targets) > 1 and (self._folder / "config.json").exists():
            raise OutputError(
                f"{self._folder} holds a model, and several formats go in subfolders beside it: "
                "choose another folder."
            )
        exits.enter_context(self._workspace)
        self._thread = exits.enter_context(ThreadPoolExecutor(1))  # which ends first
        for target in self._targets:
            self._workspace.check_names(target.subfolder, self._file_names(target))

    def _announce(self) -> None:
        for target in self._targets:
            target.plugins.collect(hooks.bitlathe_run_started, plan=target.plan)
        for notice in self._mended.notices:
            self._plugins.notice(notice)

    def _announce_resumed(self, before: str | None) -> None:
        while self._unannounced and self._unannounced[0] != before:
            self._announce_block(resumed=True)

    def _announce_block(self, resumed: bool) -> None:
        name, total = self._unannounced.pop(0), len(self._units)
        self._plugins.collect(
            hooks.bitlathe_block_finished,
            name=name,
            finished=total - len(self._unannounced),
            total=total,
            resumed=resumed,
        )

    def _lay_out(self, allocation: list[Rule]) -> list[str]:
        workspace, stagings = self._workspace, self._blocks.stagings
        workspace.prepare([staging.shards for staging in stagings], allocation)
        if workspace.is_whole:
            return self._units
        if damaged := self._blocks.forget_damaged():
            self._plugins.notice(
                f"Done again, as their working files are damaged: {some(damaged)}."
            )
        for staging in stagings:
            staging.write_floats(None, {})
        return list(workspace.finished)

    def _stored(self, names: Sequence[str]) -> Mapping[str, BlockResult]:
        return _Finished(names, lambda name: self._on_leader(partial(self._blocks.read, name)))

    def _complete(self, seconds: Mapping[str, float], score: Score) -> Summary:
        finished = self._workspace.finished
        records = [finished[unit] for unit in self._units if unit in finished]
        summary = Summary.of(self._provenance, records).plus(seconds)
        if self._workspace.is_ready(self._model.files.side_digest()):
            summary = replace(self._measured(summary), qualities=self._workspace.withheld)
        else:
            summary = self._let_listeners_add(self._measured(self._fill_and_verify(summary)), score)
        if not self._force:
            self._withhold_ruin(summary)
        for notice in self._workspace.publish([target.subfolder for target in self._targets]):
            self._plugins.notice(notice)
        return summary

    def _measured(self, summary: Summary) -> Summary:
        """With each container's real size, which a plan can only estimate."""
        stagings = [own for own in self._blocks.stagings if own.target.container]
        paths = {own.target.packer.name: own.folder / str(own.target.container) for own in stagings}
        sizes = {name: path.stat().st_size for name, path in paths.items() if path.exists()}
        return replace(summary, container_bytes=sizes)

    def _withhold_ruin(self, summary: Summary) -> None:
        for target in self._targets:
            if cause := explain_ruin(summary.result(target, self._folder)):
                self._workspace.withhold(summary.qualities, self._model.files.side_digest())
                raise RecipeError(
                    f"The result is ruined, so it is not published. {cause} Other settings need "
                    "--overwrite. The same command with --force publishes this one as it is."
                )

    def _fill_and_verify(self, summary: Summary) -> Summary:
        clock = Clock()
        if damaged := self._blocks.damaged():
            raise OutputError(
                f"The working files of {some(damaged)} have changed on disk: run the same "
                "command, which does them again."
            )
        self._remember_places()
        for staging in self._blocks.stagings:
            target = staging.target
            record = summary.record(target, self._file_names(target))
            staging.fill(self._side_files(), self._mended.documents, record)
            # Each layer was unpacked as it was written. A container has been written since.
            staged = Checkpoint(staging.folder, self._model.files.access, runnable=False)
            if problems := inspect(staged, is_round_tripped=not target.container).problems:
                raise PluginError(
                    f"The {target.packer} wrote a faulty checkpoint: {' '.join(problems)}"
                )
        self._model.files.require_unchanged()
        clock.lap("verify")
        return summary.plus(clock.seconds)

    def _let_listeners_add(self, summary: Summary, score: Score) -> Summary:
        access, qualities = self._model.files.access, {}
        for staging in self._blocks.stagings:
            target = staging.target
            replies = self._plugins.collect(
                hooks.bitlathe_checkpoint_staged,
                result=summary.result(target, self._folder),
                folder=staging.folder,
                trust_remote_code=access.trust_remote_code,
                disabled=list(access.disabled),
                score=partial(score, staging.folder),
            )
            for reply in replies:
                if isinstance(reply, Quality):
                    qualities[target.packer.name] = reply
            record = summary.record(target, self._file_names(target))
            staging.write_record(with_digests(record, staging.folder, self._timed))
        return replace(summary, qualities=qualities)

    def _remember_places(self) -> None:
        try:
            remember(self._provenance.source, self._provenance.revision)
            remember(self._provenance.base, self._provenance.base_revision)
            remember(self._targets[0].plan.recipe.dataset, self._provenance.data_digest)
        except OSError as error:
            self._plugins.notice(
                f"The cache cannot be written ({error.strerror}), so `eval` will need --source."
            )

    def _side_files(self) -> list[str]:
        return [name for name in self._model.files.side_files() if name not in self._superseded]

    def _file_names(self, target: Target) -> list[str]:
        manifest = target.packer.manifest
        own = [*manifest.config_files, *manifest.container_files, *filter(None, [target.container])]
        side = dict.fromkeys([*self._side_files(), *self._mended.documents])
        return [*side, *self._added, *own, RECORD_FILE, "config.json"]


def _start_fetching(weight: QuantizedWeight) -> QuantizedWeight:
    """Its copy on the CPU, which must not be read before the device has been waited for."""
    index = weight.group_index
    return QuantizedWeight(
        weight.codes.to("cpu", non_blocking=True),
        weight.grid.to("cpu", non_blocking=True),
        weight.scheme,
        None if index is None else index.to("cpu", non_blocking=True),
    )


@dataclass(frozen=True)
class _Finished(Mapping[str, BlockResult]):
    names: Sequence[str]
    read: Callable[[str], BlockResult]

    def __getitem__(self, name: str) -> BlockResult:
        return self.read(name)

    def __contains__(self, name: object) -> bool:
        return name in self.names

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)
