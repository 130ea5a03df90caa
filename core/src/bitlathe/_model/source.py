"""Open a model to quantize, or to compare with."""

from bitlathe import hooks
from bitlathe._model.files import ModelFiles
from bitlathe._model.model import Model
from bitlathe._model.skeleton import build_skeleton
from bitlathe._model.untying import untied
from bitlathe._plugins.discovery import Catalog
from bitlathe._plugins.selection import Plugins
from bitlathe._support.text import some
from bitlathe.contracts import StoredTensors
from bitlathe.errors import ModelError, RecipeError


def open_model(files: ModelFiles, adapters: Plugins, *, runnable: bool) -> Model:
    files.refuse_adapter()
    tensors = _float_tensors(files, adapters)
    model = Model(files, tensors, build_skeleton(files, runnable=runnable), adapters)
    steps = (each for each in adapters.companions if each.of_kind("step"))
    if any(step.selected[0].manifest.unties(step.options[0]) for step in steps):
        model = untied(model, adapters, runnable)
    if faults := model.faults():
        raise ModelError(
            f"The weights of {files.name} do not fit its config ({some(faults)}): "
            "download or copy the model again."
        )
    return model


def _float_tensors(files: ModelFiles, adapters: Plugins) -> StoredTensors:
    decoded = adapters.call(hooks.bitlathe_decode_source, tensors=files, config=files.config)
    declared = files.config.get("quantization_config")
    if declared and decoded is None:
        converting = " `bitlathe convert` changes its format." if _is_convertible(declared) else ""
        raise ModelError(
            f"{files.name} is already quantized ({declared.get('quant_method', 'unnamed')}), and "
            "quantizing twice compounds the loss: start from the model it was made from."
            + converting
        )
    tensors = decoded or files
    for name, spec in tensors.specs().items():
        if spec.dtype.is_floating_point and spec.dtype.itemsize == 1:
            raise ModelError(
                f"No adapter decodes {name}, which is {spec.dtype}: use a 16-bit copy of the model."
            )
    return tensors


def _is_convertible(declared: dict[str, object]) -> bool:
    packer = Catalog().reader_of(declared.get("quant_method"))
    if not packer:
        return False
    try:
        reading = Plugins([packer]).call(hooks.bitlathe_read_config, document=declared)
    except RecipeError:
        return False
    return reading is not None and packer.has_kinds_of(reading.recipe)
