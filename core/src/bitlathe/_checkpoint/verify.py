"""Check a checkpoint's config against its tensors, and its tensors against each other."""

from collections import defaultdict
from collections.abc import Iterator

from bitlathe import hooks
from bitlathe._checkpoint.reader import Checkpoint
from bitlathe._model.activations import Site
from bitlathe._model.files import INDEX_FILE, Access, Location
from bitlathe._plan.contents import PackedLayer
from bitlathe._support.tensors import in_pieces, is_finite
from bitlathe._support.text import some
from bitlathe.contracts import Verification
from bitlathe.errors import ModelError


def verify_checkpoint(location: Location, access: Access) -> Verification:
    return inspect(Checkpoint(location, access, runnable=False))


def inspect(checkpoint: Checkpoint, is_round_tripped: bool = False) -> Verification:
    """If the layers are known to unpack, one of each scheme shows that the config agrees."""
    plan, problems = checkpoint.plan, structural_problems(checkpoint)
    faults = defaultdict(list)
    by_scheme = {layer.scheme: layer for layer in checkpoint.packed}
    for layer in by_scheme.values() if is_round_tripped else checkpoint.packed:
        if not _shape_fault(checkpoint, layer):
            for fault in _value_faults(checkpoint, layer):
                faults[fault].append(layer.stored_name)
    for site in checkpoint.sites:
        if not _shape_fault(checkpoint, site) and not _has_usable_range(checkpoint, site):
            faults["A static scale is zero, negative or not finite"].append(site.stored_name)
    stand_ins = {f"{layer.stored_name}.weight" for layer in checkpoint.packed}
    for key in {keys[0] for keys in checkpoint.model.layout.sources.values()} - stand_ins:
        if key in checkpoint.files.tensors and not _is_finite(checkpoint, key):
            faults["NaN or infinity"].append(key)
    problems += [f"{fault}: {some(sorted(names))}." for fault, names in faults.items()]
    problems += _index_problems(checkpoint)

    warnings = []
    if conflicts := plan.fused_conflicts:
        warnings.append(f"Layers that runtimes fuse differ in scheme: {some(conflicts)}.")
    if checkpoint.strays:
        warnings.append(f"The model class does not load {some(sorted(checkpoint.strays))}.")
    runtimes = None
    if (plan.quantized or checkpoint.sites) and not problems:
        runtimes = checkpoint.plugins.call(
            hooks.bitlathe_check_runtimes, plan=plan, config=checkpoint.config
        )
    return Verification(
        checkpoint.packer.name, len(checkpoint.packed), problems, warnings, runtimes or []
    )


def structural_problems(checkpoint: Checkpoint) -> list[str]:
    """What the headers alone show."""
    parts: list[PackedLayer | Site] = [*checkpoint.packed, *checkpoint.sites]
    misshapen = [fault for part in parts if (fault := _shape_fault(checkpoint, part))]
    blamed = {checkpoint.plan.layout.layers[n].weight.parameter for n in checkpoint.undeclared}
    found = {
        "Packed, but the config declares them float": checkpoint.undeclared,
        "Declared quantized, but not packed": checkpoint.unpacked,
        "Packed tensors do not fit the declared scheme": misshapen,
        "Scales or the like belong to no packed layer, and would be ignored": _orphans(checkpoint),
        "Tensors do not fit the model": [
            fault for fault in checkpoint.model.faults() if fault.split()[0] not in blamed
        ],
    }
    return [f"{title}: {some(names)}." for title, names in found.items() if names]


def _orphans(checkpoint: Checkpoint) -> list[str]:
    """Such as the activation scales that AWQ's search leaves in some families."""
    suffixes = {suffix for layer in checkpoint.packed for suffix in layer.tensors} - {"weight"}
    return [key for key in checkpoint.model.conversion.unused if key.rpartition(".")[2] in suffixes]


def open_to_run(location: Location, access: Access) -> Checkpoint:
    checkpoint = Checkpoint(location, access, runnable=True)
    if problems := structural_problems(checkpoint):
        raise ModelError(f"{location} is faulty. {' '.join(problems)}")
    return checkpoint


def _shape_fault(checkpoint: Checkpoint, part: PackedLayer | Site) -> str | None:
    for suffix, expected in part.tensors.items():
        name = f"{part.stored_name}.{suffix}"
        found = checkpoint.files.tensors.get(name)
        if found is None:
            return f"{name} is missing"
        # Readers cast scales to their own float type, so any will do. 8-bit floats are codes.
        types = found.dtype, expected.dtype
        floats = all(dtype.is_floating_point and dtype.itemsize > 1 for dtype in types)
        same_shape = (found.shape or (1,)) == (expected.shape or (1,))
        if not (same_shape and (floats or found.dtype == expected.dtype)):
            return (
                f"{name} is {found.dtype} {list(found.shape)} in place of "
                f"{expected.dtype} {list(expected.shape)}"
            )
    return None


def _value_faults(checkpoint: Checkpoint, layer: PackedLayer) -> Iterator[str]:
    try:
        weight, scheme = checkpoint.unpack(layer), layer.scheme
    except ModelError as error:
        yield str(error).rstrip(".")
        return
    scales, zeros = weight.grid.scales, weight.grid.zeros
    if not is_finite(scales):
        yield "Scales are NaN or infinite"
    elif not scales.any():
        yield "All scales are zero"
    if scheme.symmetric and bool((zeros != checkpoint.plan.limits.zero_range(scheme)[0]).any()):
        yield "Symmetric zero points are off the midpoint, so the config names the wrong convention"
    groups = weight.column_groups()
    if int(groups.min()) < 0 or int(groups.max()) >= scales.shape[1]:
        yield "The group index is out of range"
    elif weight.group_index is not None and not checkpoint.plan.regroups:
        yield "Groups are reordered, which the config does not declare"


def _has_usable_range(checkpoint: Checkpoint, site: Site) -> bool:
    """Its float tensors are scales, and any others zero points."""
    tensors = map(checkpoint.files.read, site.stored_tensors)
    return all(is_finite(t) and bool(t.min() > 0) for t in tensors if t.is_floating_point())


def _is_finite(checkpoint: Checkpoint, key: str) -> bool:
    return all(is_finite(piece) for _, piece in in_pieces(checkpoint.files.read, key))


def _index_problems(checkpoint: Checkpoint) -> list[str]:
    files = checkpoint.files
    if checkpoint.packer.manifest.container:
        return []
    if not files.index:
        shadowed = (files.folder / INDEX_FILE).exists()
        return [f"model.safetensors hides the shards of {INDEX_FILE}."] if shadowed else []
    indexed = {name: file for name, file in files.location.items() if file not in files.unindexed}
    astray = [name for name, file in indexed.items() if files.index.get(name) != file]
    return [f"The index omits or misplaces {some(astray)}."] if astray else []
