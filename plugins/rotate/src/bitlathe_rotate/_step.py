"""The rotations of QuaRot (Ashkboos et al., 2024), which SpinQuant calls R1 and R2."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor

from bitlathe.contracts import Layout, Rotation
from bitlathe.errors import RecipeError
from bitlathe.hooks import hookimpl
from bitlathe_rotate import RotateOptions
from bitlathe_rotate._folding import Folding
from bitlathe_rotate._online import online_rotations
from bitlathe_rotate._orthogonal import Orthogonal
from bitlathe_rotate._probe import Probe
from bitlathe_rotate._structure import Obstacle, Stream, find_stream, find_value_heads


@dataclass(eq=False)
class Rotate:
    options: RotateOptions
    _layout: Layout = field(init=False)
    _online: list[Rotation] = field(default_factory=list)
    _folding: Folding | None = None
    _notes: list[str] = field(default_factory=list)

    @hookimpl
    def bitlathe_describe_model(self, layout: Layout) -> None:
        if layout.task:
            raise RecipeError("The step rotate needs a decoder-only language model: leave it out.")
        self._layout = layout  # a plan's may be a copy, with the embeddings among its layers
        self._online = online_rotations(layout, self.options) if self.options.is_online else []
        layout.rotations += self._online

    @hookimpl
    def bitlathe_remark(self) -> list[str]:
        # Before any weight is read: the probe borrows the model, which a run must not be using.
        self._prepare(self._layout)
        return self._notes

    @hookimpl
    def bitlathe_rewrite_parameter(
        self, name: str, read: Callable[[str], Tensor], layout: Layout
    ) -> Tensor | None:
        return self._prepare(layout).rewrite(name, read)

    def _prepare(self, layout: Layout) -> Folding:
        if self._folding:
            return self._folding
        options, probe = self.options, Probe(layout)
        size = options.block_size if options.residual else None
        if size and probe.width % size:
            raise RecipeError(f"The block size {size} does not divide the width {probe.width}.")
        rotation = Orthogonal(probe.width, size or probe.width, options.seed)
        stream = Stream(set(), set(), {}, {})
        if options.residual:
            stream = self._find_stream(layout, probe, rotation)

        heads = find_value_heads(layout, probe) if options.values else []
        if options.values and (left := len(layout.attentions) - len(heads) or not heads):
            if not (heads or options.residual or self._online):
                raise RecipeError("The step rotate finds no head of values that it can rotate.")
            self._notes.append(
                f"The step rotate leaves the values of {left:d} attention modules as they are, "
                "since a gate, a clamp or the like follows them."
            )
        if self._online and any(layer.is_expert for layer in layout.layers.values()):
            self._notes.append("No runtime rotates beside an expert, so the experts are left out.")
        values = [(each, Orthogonal(each.size, each.size, options.seed)) for each in heads]
        self._folding = Folding(layout, stream, rotation, values, self._online)
        return self._folding

    def _find_stream(self, layout: Layout, probe: Probe, rotation: Orthogonal) -> Stream:
        try:
            stream = find_stream(layout, probe, rotation)
        except Obstacle as obstacle:
            raise RecipeError(
                f"The residual stream of this model cannot be rotated: {obstacle}. "
                "Use --step rotate:residual=false."
            ) from None
        if layout.unloaded:
            self._notes.append(
                f"Layers that the model class does not load, such as {layout.unloaded[0]}, are "
                "copied without the rotation, and so will not work with the result."
            )
        return stream
