"""Plan the two tables with a row for each token: the embeddings and the output layer."""

from dataclasses import replace

from bitlathe.contracts import LayerSpec, Layout, Recipe, Rule
from bitlathe.errors import RecipeError
from bitlathe.manifest import FLOAT_BITS, INTEGERS, Activations, Capabilities

# So many weights of a table are quantized at once, whatever the vocabulary.
_RUN_ELEMENTS = 2**24


def with_embeddings(layout: Layout) -> Layout:
    """A copy whose layers include them. Packers that cannot hold them never see it."""
    if layout.embeddings is None:
        return layout
    return replace(layout, layers=layout.layers | {layout.embeddings.name: layout.embeddings})


def packs_tables(recipe: Recipe, capabilities: Capabilities) -> bool:
    """Whether the tables are quantized where no rule names them."""
    if recipe.embedding_bits is None:
        return capabilities.embeddings == "packed" and recipe.quantize_unmatched
    return recipe.embedding_bits != FLOAT_BITS


def table_recipe(recipe: Recipe, capabilities: Capabilities) -> Recipe:
    """The recipe as it holds for a table: in the format's first type, with inputs in float."""
    first = capabilities.number_types[0] if capabilities.number_types else INTEGERS
    changes: dict[str, object] = {"inputs": None, "quantize_unmatched": True, "lm_head": True}
    if recipe.inputs or (recipe.number_type or INTEGERS.name) != first.name:
        changes |= {"number_type": first.name, "group_size": None, "symmetric": not first.offsets}
    if recipe.embedding_bits not in (None, FLOAT_BITS):
        changes["bits"] = recipe.embedding_bits
    return recipe.model_copy(update=changes)


def require_fit_for_embeddings(rule: Rule, layout: Layout) -> None:
    if isinstance(rule.inputs, Activations):
        raise RecipeError(f"'{rule.pattern}' rounds inputs, and the embeddings' inputs are tokens.")
    # A recipe file's algorithms are for whole modifiers, and there it is the same.
    if rule.method and rule.match == "segments" and not layout.is_tied:
        raise RecipeError(
            f"'{rule.pattern}' names an algorithm, and untied embeddings are simply rounded."
        )


def table_runs(spec: LayerSpec, is_divisible: bool) -> list[slice]:
    """The runs of rows that are quantized in turn."""
    rows, columns = spec.shape
    # Each run takes the statistics of the inputs anew, which should not cost more than the run.
    height = max(_RUN_ELEMENTS // columns, 2 * columns) if is_divisible else rows
    return [slice(start, min(start + height, rows)) for start in range(0, rows, height)]
