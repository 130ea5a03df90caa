"""How servers fuse layers, and split them over GPUs. It was read from their source."""

from dataclasses import dataclass

from bitlathe.contracts import Layout, Plan, Scheme
from bitlathe.hooks import hookimpl
from bitlathe.manifest import Options
from bitlathe_serving._fusing import mark_fused

_TENSOR_PARALLEL_SIZES = (1, 2, 4, 8, 16)


@dataclass(eq=False)
class Serving:
    options: Options

    # First, so that the adapter of a model family has the last word.
    @hookimpl(tryfirst=True)
    def bitlathe_describe_model(self, layout: Layout) -> None:
        mark_fused(layout)

    @hookimpl(trylast=True)
    def bitlathe_count_splits(self, plan: Plan) -> list[int]:
        return _tensor_parallel_sizes(plan)


def _tensor_parallel_sizes(plan: Plan) -> list[int]:
    """The numbers of GPUs over which the heads, and every layer's groups, split evenly."""
    config = plan.layout.model.config.get_text_config()
    heads = getattr(config, "num_attention_heads", 1)
    shared = getattr(config, "num_key_value_heads", None) or heads
    hidden = getattr(config, "hidden_size", None)
    # The layers that write to the residual stream are split by input, and so by group.
    by_input = {
        (spec.shape[1], scheme)
        for spec, scheme in plan.quantized
        if spec.shape[0] == hidden and (spec.is_expert or not spec.fused_into)
    }
    return [
        size
        for size in _TENSOR_PARALLEL_SIZES
        if heads % size == 0 and (shared % size == 0 or size % shared == 0)
        if all(_splits(width, scheme, size) for width, scheme in by_input)
    ]


def _splits(width: int, scheme: Scheme, parts: int) -> bool:
    whole_words = width * scheme.bits % (32 * parts) == 0
    return parts == 1 or (whole_words and width % (parts * max(scheme.group_size, 1)) == 0)
