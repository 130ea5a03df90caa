"""How much calibration data a run takes, and how long its effort makes it."""

import math
from datetime import timedelta

import torch

from bitlathe._model.model import Model
from bitlathe._plan.memory import Resources
from bitlathe._recipe.defaults import effort_of
from bitlathe._recipe.request import Request
from bitlathe._recipe.settings import DEFAULT_ALGORITHM
from bitlathe.contracts import Recipe
from bitlathe.errors import RecipeError

# Other accelerators than CUDA's compute in float32, and so get a CPU's sizes.
_ON_CPU = {"nsamples": 32, "seqlen": 512, "batch_size": 1}
_ON_GPU = {"nsamples": 128, "seqlen": 2048, "batch_size": 8}
# Of the default run on one server core, for each token and each weight that it passes through.
_CORE_SECONDS = 1.6e-10


def size_calibration(
    request: Request, model: Model, resources: Resources
) -> tuple[Recipe, list[str]]:
    settings, recipe, notes = request.settings, request.recipe, []
    usual = _ON_GPU if resources.device.type == "cuda" else _ON_CPU
    sizes = usual | {"nsamples": int(usual["nsamples"] * effort_of(settings, recipe).samples)}
    sizes |= recipe.model_dump(include=set(sizes), exclude_none=True)
    if sizes["seqlen"] > (longest := model.longest_sequence):
        if settings.seqlen:
            raise RecipeError(f"--seqlen {sizes['seqlen']} is over the model's limit of {longest}.")
        if recipe.seqlen:
            notes.append(f"The recipe's seqlen is cut to the model's limit of {longest}.")
        sizes["seqlen"] = longest
    if recipe.blend and not recipe.dataset:
        raise RecipeError("--blend mixes the built-in corpus into a --dataset, and none is given.")
    if (task := model.layout.task) and not task.reads_text:
        if settings.blend or not recipe.dataset:
            raise RecipeError(
                "The built-in text cannot calibrate this model: pass a --dataset of its own kind "
                "of input with no --blend, or use --algo rtn."
            )
        recipe = recipe.model_copy(update={"blend": None})
    if recipe.blend and settings.blend is None and not model.files.has_tokenizer():
        notes.append("The model has no tokenizer, so no built-in text is blended into the data.")
        recipe = recipe.model_copy(update={"blend": None})
    if (count := resources.processes) > 1:
        each = math.ceil(sizes["batch_size"] / count)
        notes.append(f"{count} processes share the samples, each with {each} of every batch.")
    if settings.effort and recipe.algorithm == DEFAULT_ALGORITHM:
        tokens = sizes["nsamples"] * sizes["seqlen"]
        usual_tokens = usual["nsamples"] * min(usual["seqlen"], longest)
        notes.append(_expected_time(request, model, resources, tokens, usual_tokens))
    return recipe.model_copy(update=sizes), notes


def _expected_time(
    request: Request, model: Model, resources: Resources, tokens: int, usual_tokens: int
) -> str:
    work = tokens * effort_of(request.settings, request.recipe).pace
    text = f"--effort {request.settings.effort} takes about {work / usual_tokens:.2g} times as long"
    if resources.device.type != "cpu":
        return f"{text} as the defaults."
    cores = torch.get_num_threads() * resources.processes
    minutes = math.ceil(_CORE_SECONDS * work * _weights_per_token(model) / cores / 60)
    return f"{text} as the defaults: roughly {timedelta(minutes=minutes)} on this CPU."


def _weights_per_token(model: Model) -> float:
    layers = [spec for spec in model.layout.layers.values() if spec.block]
    dense = sum(spec.size for spec in layers if not spec.is_expert)
    experts = [spec for spec in layers if spec.is_expert]
    # An expert's layers share all but the last part of their names.
    count = len({spec.name.rpartition(".")[0] for spec in experts}) or 1
    chosen = getattr(model.text_config, "num_experts_per_tok", None) or 1
    routed = chosen * len({spec.block for spec in experts}) / count
    return dense + routed * sum(spec.size for spec in experts)
