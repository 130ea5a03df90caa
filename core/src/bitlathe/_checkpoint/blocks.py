"""The finished blocks in the working folder: write them, check them, and read them back."""

from collections.abc import Sequence
from dataclasses import replace

from bitlathe._checkpoint import journal
from bitlathe._checkpoint.staging import Staging
from bitlathe._checkpoint.workspace import Workspace
from bitlathe._model.model import Model
from bitlathe._plan.blocks import BlockRecord, BlockResult
from bitlathe._plan.target import Target
from bitlathe._support.clock import Clock


class StoredBlocks:
    def __init__(self, workspace: Workspace, model: Model, targets: Sequence[Target]) -> None:
        self._workspace, self._model = workspace, model
        self.stagings = [Staging(t, model, workspace.staged, workspace.scratch) for t in targets]
        units = [unit for unit in targets[0].units if unit]
        self._numbers = {unit: number for number, unit in enumerate(units)}
        self._rescales = bool(targets[0].plan.recipe.steps)

    def write(self, result: BlockResult) -> None:
        clock = Clock()
        for staging in self.stagings:
            staging.write_weights(result.name, result.weights)
            staging.shards.write_all(result.ranges)
            staging.write_floats(result.name, result.floats)
        if self._rescales:
            path = self._workspace.rescalings(self._numbers[result.name])
            journal.write_rescalings(path, result.rescalings)
        self._model.files.require_unchanged()
        checksum = self._sync(result.name)
        clock.lap("pack and write")
        seconds = result.record.seconds | clock.seconds
        self._record(result.name, result.record, checksum=checksum, seconds=seconds)

    def read(self, name: str) -> BlockResult:
        staging, path = self.stagings[0], self._workspace.rescalings(self._numbers[name])
        rescalings = journal.read_rescalings(path) if self._rescales else []
        weights, vectors = staging.read_weights(name), staging.read_vectors(name)
        ranges = staging.read_ranges(name)
        return BlockResult(name, weights, vectors, rescalings=rescalings, ranges=ranges)

    def store_tuned(self) -> None:
        """Put the journal's grids and vectors in place. Safe to repeat after a crash."""
        tuning = journal.TuningFile(self._workspace.tuning)
        for name in self._model.layout.blocks:
            record, tuned = self._workspace.finished[name], tuning.read(name)
            self._record(name, record, checksum=None)  # which would not hold midway
            weights = self.stagings[0].read_weights(name)
            weights = {key: replace(own, grid=tuned.grids[key]) for key, own in weights.items()}
            for staging in self.stagings:
                staging.write_weights(name, weights)
                staging.write_vectors(tuned.vectors)
            self._record(name, record, checksum=self._sync(name))

    def damaged(self) -> list[str]:
        return [
            name
            for name in self._numbers
            if name in self._workspace.finished and self._is_damaged(name)
        ]

    def forget_damaged(self) -> list[str]:
        workspace, damaged = self._workspace, self.damaged()
        # Release 0.1.0 recorded a conversion as one block, which is simply done again.
        for name in workspace.finished.keys() - self._numbers.keys():
            workspace.forget_block(0, name)
        # A block cannot be done again among blocks that have been tuned since.
        is_whole = not damaged and len(workspace.finished) == len(self._numbers)
        tuned = workspace.tuning
        starts_over = tuned.exists() and not (is_whole and journal.is_intact(tuned))
        if starts_over:
            damaged = list(workspace.finished)
        for name in damaged:
            workspace.forget_block(self._numbers[name], name)
        if starts_over:
            tuned.unlink()
        return damaged

    def _is_damaged(self, name: str) -> bool:
        if self._rescales and not journal.is_intact(
            self._workspace.rescalings(self._numbers[name])
        ):
            return True
        return self._workspace.finished[name].checksum not in (None, self._checksum(name))

    def _record(self, name: str, record: BlockRecord, **changes: object) -> None:
        self._workspace.finish_block(self._numbers[name], name, record.model_copy(update=changes))

    def _sync(self, name: str) -> int:
        for staging in self.stagings:
            staging.shards.sync()
        return self._checksum(name)

    def _checksum(self, name: str) -> int:
        checksum = 0
        for staging in self.stagings:
            checksum = staging.shards.checksum(staging.target.units[name].tensors, checksum)
        return checksum
