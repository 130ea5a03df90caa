"""What a run did, as its record and its result give it."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from bitlathe._plan.blocks import BlockRecord
from bitlathe._plan.target import Target
from bitlathe._recipe.record import Provenance, Record, Report
from bitlathe.contracts import Quality, Result


@dataclass(frozen=True)
class Summary:
    provenance: Provenance
    blocks: BlockRecord
    """All blocks' records as one."""
    qualities: Mapping[str, Quality] = field(default_factory=dict)
    """By format."""
    container_bytes: Mapping[str, int] = field(default_factory=dict)
    """Each container's size as written, by format."""

    @classmethod
    def of(cls, provenance: Provenance, records: Sequence[BlockRecord]) -> Self:
        notes: dict[str, list[str]] = defaultdict(list)
        seconds: Counter[str] = Counter()
        tokens: dict[str, int] = {}
        errors: dict[str, float] = {}
        for record in records:
            for message, layers in record.notes.items():
                notes[message] += layers
            seconds.update(record.seconds)
            tokens |= record.tokens_per_expert
            errors |= record.weight_errors
        blocks = BlockRecord(
            notes=notes, tokens_per_expert=tokens, weight_errors=errors, seconds=dict(seconds)
        )
        return cls(provenance, blocks)

    def plus(self, seconds: Mapping[str, float]) -> Self:
        """With the time of further phases."""
        blocks = self.blocks.model_copy(update={"seconds": {**self.blocks.seconds, **seconds}})
        return replace(self, blocks=blocks)

    def record(self, target: Target, files: list[str]) -> Record:
        plan = target.plan
        report = Report(
            quantized_share=plan.quantized_share,
            bits_per_weight=plan.bits_per_weight,
            tokens_per_expert=self.blocks.tokens_per_expert,
            notes=self.blocks.notes,
        )
        record = Record(recipe=plan.recipe, provenance=self.provenance, report=report, files=files)
        return record.without_paths()

    def result(self, target: Target, output: Path) -> Result:
        provenance, source = self.provenance, self.provenance.source
        if provenance.is_folder:
            source = next((str(folder.resolve()) for folder in provenance.source_folders()), None)
        size = self.container_bytes.get(target.packer.name, target.plan.output_bytes)
        return Result(
            output=output / target.subfolder,
            plan=replace(target.plan, output_bytes=size),
            format=target.packer.name,
            source=source,
            base=provenance.base,
            calibration_tokens=0 if provenance.converted_from else provenance.calibration_tokens,
            quality=self.qualities.get(target.packer.name),
            **self.blocks.model_dump(exclude={"checksum"}),
        )
