"""Check a plan against the format and the runtimes, before any work."""

from collections.abc import Iterable

from bitlathe._model.model import Model
from bitlathe._model.tokenizer import load_tokenizer, short_chat
from bitlathe._plan.schemes import GROUP_SIZES
from bitlathe._plugins.discovery import Catalog, Plugin
from bitlathe._plugins.validation import scale_sets
from bitlathe._support.text import some
from bitlathe.contracts import Plan, Scheme
from bitlathe.errors import ModelError, RecipeError
from bitlathe.manifest import INTEGERS, WHOLE_ROW, Capabilities, Preset


def require_format_fits(plan: Plan, packer: Plugin, catalog: Catalog) -> None:
    capabilities = packer.capabilities(plan.recipe.options)
    if lack := _lack(plan, capabilities):
        able = able_formats(plan, catalog)
        remedy = f"Use --format {' or '.join(able)}." if able else "No format holds all of this."
        if mixes := _mixes_of_width(plan, packer):
            remedy = f"Use --scheme {' or '.join(mixes)}."
        raise RecipeError(f"The format {packer.name} cannot hold {lack}. {remedy}")
    if not (plan.quantized or plan.recipe.kv_cache or plan.recipe.mix in packer.manifest.presets):
        raise RecipeError(f"Nothing is quantized, so the format {packer.name} has nothing to hold.")
    _require_groups_divide(plan, packer)


def _mixes_of_width(plan: Plan, packer: Plugin) -> list[str]:
    """Those with the bits that were asked for, if the format has that width only in mixes."""
    able = packer.capabilities(plan.recipe.options).narrowed_to(INTEGERS.name)
    if plan.recipe.number_type or not able or plan.recipe.bits in able.bits:
        return []
    presets = packer.manifest.presets.items()
    return [name for name, own in presets if own.mix and own.bits == plan.recipe.bits]


def _require_groups_divide(plan: Plan, packer: Plugin) -> None:
    misfits = {
        spec: size
        for spec, scheme in plan.quantized
        for size in _group_sizes(scheme)
        if spec.shape[1] % size
    }
    if not misfits:
        return
    widths = {spec.shape[1] for spec, _ in plan.quantized}

    def divide(sizes: Iterable[int]) -> bool:
        return all(width % size == 0 for size in sizes for width in widths)

    named = [f"{spec.name} (width {spec.shape[1]}, groups of {n})" for spec, n in misfits.items()]
    schemes = [scheme for spec, scheme in plan.quantized if spec in misfits]
    able = packer.capabilities(plan.recipe.options).narrowed_to(schemes[0].number_type)
    offered = (able and able.group_sizes) or (16, *GROUP_SIZES, 256, WHOLE_ROW)
    sizes = [str(size) for size in offered if divide([size])]
    presets = [name for name, own in packer.manifest.presets.items() if divide(_group_sizes(own))]
    # --group-size is for the weights, and leaves the inputs' groups as they are.
    inputs_fit = divide(s.inputs.group_size for s in schemes if s.inputs and s.inputs.group_size)
    if (sizes and inputs_fit) or not presets:
        remedy = f"--group-size fit every layer: {', '.join(sizes) or 'none'}"
    else:
        remedy = f"--scheme fit every layer: {', '.join(presets)}"
    raise RecipeError(
        f"The group size does not divide the width of {some(named)}. These values of {remedy}."
    )


def _group_sizes(scheme: Scheme | Preset) -> list[int]:
    sizes = scheme.group_size, scheme.inputs and scheme.inputs.group_size
    return [size for size in sizes if size]


def able_formats(plan: Plan, catalog: Catalog) -> dict[str, Capabilities]:
    formats = {packer.name: packer.capabilities({}) for packer in catalog.working("packer")}
    return {name: able for name, able in formats.items() if not _lack(plan, able)}


def _lack(plan: Plan, capabilities: Capabilities) -> str | None:
    if plan.regroups and not capabilities.group_index:
        return "reordered groups, which need a group index"
    if plan.layout.rotations and not capabilities.rotations:
        return "rotations at run time"
    if plan.recipe.kv_cache and not capabilities.activations:
        return "a quantized KV cache"
    if plan.embedding_scheme and capabilities.embeddings == "float":
        return "quantized embeddings"
    for scheme in plan.schemes:
        if lack := _scheme_lack(scheme, capabilities):
            return lack
    if len(plan.schemes) > 1 and not capabilities.mixed_schemes:
        return "layers that differ in scheme"
    rows, columns = capabilities.shape_multiples
    for spec, _ in plan.quantized:
        if not capabilities.fits(spec.shape):
            return (
                f"{spec.name}, whose shape {list(spec.shape)} is no multiple of {rows} x {columns}"
            )
    return None


def _scheme_lack(scheme: Scheme, capabilities: Capabilities) -> str | None:
    able = capabilities.narrowed_to(scheme.number_type)
    if able is None:
        names = ", ".join(kind.name for kind in capabilities.number_types)
        return f"the number type {scheme.number_type} (it has {names})"
    if scheme.inputs and not capabilities.activations:
        return "quantized activations"
    weights = "weights" if scheme.number_type == INTEGERS.name else f"{scheme.number_type} weights"
    if scheme.bits not in able.bits:
        return f"{scheme.bits}-bit {weights} (it has {', '.join(map(str, able.bits))})"
    if not (able.symmetric if scheme.symmetric else able.asymmetric):
        return f"{'symmetric' if scheme.symmetric else 'asymmetric'} {weights}"
    if able.group_sizes and scheme.group_size not in able.group_sizes:
        sizes = ", ".join(map(str, able.group_sizes))
        return f"groups of {scheme.group_size} (its {weights} have {sizes})"
    return None


def require_understood(plan: Plan, plugins: Iterable[Plugin], catalog: Catalog) -> None:
    """A plugin that took a table's codes for integers would give a wrong model."""
    for kind in dict.fromkeys(map(plan.limits.type_of, plan.schemes)):
        for plugin in plugins:
            if missing := kind.features - plugin.manifest.features:
                rivals = catalog.working(plugin.kind)
                able = [p.name for p in rivals if kind.features <= p.manifest.features]
                raise RecipeError(
                    f"The {plugin} does not understand the number type {kind.name}, which needs "
                    f"{' and '.join(sorted(missing))}. These do: {', '.join(able) or 'none'}. "
                    "A plugin that serves such types says so in its manifest's `features`."
                )


def require_one_method_per_scale(plan: Plan) -> None:
    methods = {layer.spec: layer.method for layer in plan.layers}
    for members in scale_sets(dict(plan.quantized), plan.limits):
        if len({methods[spec] for spec in members}) > 1:
            names = some([spec.name for spec in members])
            raise RecipeError(f"{names} share a scale, so they need one algorithm.")


def find_problems(plan: Plan) -> list[str]:
    """What would make a finished checkpoint useless to a server."""
    refusing = " and ".join(runtime.name for runtime in plan.runtimes if runtime.refusal)
    consequence = f"{refusing or 'Serving runtimes'} would refuse the result"
    problems = []
    if conflicts := plan.fused_conflicts:
        first = next(iter(conflicts.values()))
        members = {layer.scheme: layer.spec.name for layer in reversed(first)}
        example = "; ".join(f"{name}: {scheme or 'float'}" for scheme, name in members.items())
        problems.append(
            f"Layers that runtimes fuse need one scheme, and they differ in {some(conflicts)} "
            f"({example}). {consequence}."
        )
    if protected := [spec for spec, _ in plan.quantized if spec.float_reason]:
        names = [spec.name for spec in protected]
        problems.append(
            f"The recipe targets {some(names)}, which should stay in float "
            f"({protected[0].float_reason}). {consequence}."
        )
    if not problems and plan.runtimes and all(runtime.refusal for runtime in plan.runtimes):
        reasons = "; ".join(f"{runtime.name}: {runtime.refusal}" for runtime in plan.runtimes)
        problems.append(f"No known runtime would load the result ({reasons}).")
    return problems


def tokenizer_problems(model: Model) -> list[str]:
    """As when tokens were added for a fine-tune, and its embeddings were never resized."""
    if model.layout.task or not model.files.has_tokenizer():
        return []
    try:
        tokenizer = load_tokenizer(model.files)
    except ModelError:  # a run that needs it says why
        return []
    needed = [*tokenizer(short_chat(tokenizer) or "a").input_ids, tokenizer.eos_token_id or 0]
    rows = model.skeleton.get_input_embeddings().weight.shape[0]
    if max(needed) < rows:
        return []
    text = tokenizer.convert_ids_to_tokens(max(needed))
    return [
        f"Prompts or answers need the token {text!r}, which is number {max(needed)}, and the model "
        f"has {rows} embeddings. Use the tokenizer that it was trained with, or the model as it "
        "was after resize_token_embeddings."
    ]
