"""The hooks that plugins implement. Mark each implementation with `@hookimpl`.

An implementation may leave out arguments that it does not need, and must give them no defaults.
"""

# mypy: disable-error-code="empty-body"
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Literal

import pluggy
import torch
from torch import Tensor

from bitlathe.contracts import (
    Block,
    Change,
    Choice,
    DataSource,
    Grid,
    GridLimits,
    LayerSpec,
    Layout,
    Link,
    Network,
    Plan,
    PlannedLayer,
    Prediction,
    Quality,
    QuantizedWeight,
    Reading,
    Result,
    Row,
    RunningModel,
    Runtime,
    Scheme,
    StoredTensors,
    TensorSpec,
)
from bitlathe.manifest import Activations

__all__ = ["hookimpl"]

hookimpl = pluggy.HookimplMarker("bitlathe")
_hookspec = pluggy.HookspecMarker("bitlathe")

# Adapters


@_hookspec
def bitlathe_describe_model(layout: Layout) -> None:
    """For steps too. Refine `layout` in place. Its model is a skeleton: shapes are known, values
    are not.
    """


@_hookspec(firstresult=True)
def bitlathe_encode_images(
    messages: list[dict[str, Any]],
    images: list[Any],
    processor: Callable[[], Any],
    notice: Callable[[str], None],
) -> dict[str, Tensor] | None:
    """Turn a calibration row that holds images into the arguments of one forward pass.

    Each image is a path, bytes or a PIL image. `processor()` gives the model's processor.
    """


@_hookspec(firstresult=True)
def bitlathe_choose_class(
    config: Any, files: Sequence[str], tensors: Collection[str]
) -> str | None:
    """The name of the auto class that builds a model with a `Task`. None for a decoder.

    `config` is transformers'. `files` and `tensors` are the names of the model's side files and
    of its stored tensors.
    """


@_hookspec(firstresult=True)
def bitlathe_encode_row(
    row: Row, layout: Layout, tokenizer: Any, processor: Callable[[], Any], length: int
) -> dict[str, Tensor] | None:
    """For a `Task`: one forward pass's arguments, if the row is no mere run of text."""


@_hookspec(firstresult=True)
def bitlathe_frame_tokens(ids: list[int], layout: Layout, tokenizer: Any) -> dict[str, Tensor]:
    """For a `Task`: one forward pass's arguments, from a run of text and no longer than it."""


@_hookspec(firstresult=True)
def bitlathe_predict(
    outputs: Iterable[tuple[dict[str, Tensor], Tensor]], layout: Layout, folder: Path
) -> Iterable[Prediction]:
    """For a `Task`: what to score, from each pass's arguments and its logits or last states.

    `folder` holds the side files of the model that ran.
    """


@_hookspec(firstresult=True)
def bitlathe_read_rows(data: DataSource, notice: Callable[[str], None]) -> Iterable[Row] | None:
    """The rows of the user's data, read only as far as they are taken. None for a foreign kind.

    `notice` tells the user of anything that is left out.
    """


@_hookspec(firstresult=True)
def bitlathe_decode_source(
    tensors: StoredTensors, config: Mapping[str, Any]
) -> StoredTensors | None:
    """Present an encoded source's tensors as plain floats. None for any other source."""


@_hookspec(firstresult=True)
def bitlathe_find_base(settings: Mapping[str, Any]) -> tuple[str, str | None] | None:
    """The base and the revision that this adapter_config.json names. Raise to refuse it."""


@_hookspec(firstresult=True)
def bitlathe_read_adapter(
    settings: Mapping[str, Any], tensors: StoredTensors, layout: Layout
) -> Mapping[str, Change] | None:
    """What it changes in the base that `layout` describes, by any name of each parameter."""


@_hookspec(firstresult=True)
def bitlathe_change_config(
    settings: Mapping[str, Any], tensors: StoredTensors, layout: Layout
) -> Mapping[str, Any] | None:
    """Optional. The keys of the base's config.json that it changes, such as the model's class."""


# Observers


@_hookspec(firstresult=True)
def bitlathe_observe(
    weight: Tensor, scheme: Scheme, limits: GridLimits, importance: Tensor | None
) -> Grid:
    """Choose a grid for `weight` [out, in]. `importance` [in] weighs each column's error."""


@_hookspec(firstresult=True)
def bitlathe_observe_range(
    values: Tensor, counts: Tensor, scheme: Activations
) -> tuple[float, float]:
    """Choose the lowest and the highest activation that a static scale is to reach.

    Calibration saw `counts[i]` activations within 2% of `values[i]`. The values ascend, and the
    first and the last are the exact extremes.
    """


# Algorithms


@_hookspec(firstresult=True)
def bitlathe_quantize_block(block: Block) -> Mapping[str, QuantizedWeight]:
    """Quantize every layer in `block.layers`, and return the results by layer name."""


@_hookspec(firstresult=True)
def bitlathe_estimate_memory(
    layers: list[LayerSpec], batch_tokens: int, device: torch.device
) -> int | None:
    """Optional. The bytes that quantizing these layers takes, beyond their weights and results."""


# Steps


@_hookspec(firstresult=True)
def bitlathe_rewrite_parameter(
    name: str, read: Callable[[str], Tensor], layout: Layout
) -> Tensor | None:
    """A parameter's new value, or None to keep it. It is asked whenever one is read, so be pure.

    `read(name)` gives any parameter in float32, as the steps before this one leave it.
    """


@_hookspec(firstresult=True)
def bitlathe_rescale_block(block: Block) -> Mapping[Link, Tensor] | None:
    """Positive scales [in] for any of `block.links()`, before the block is quantized.

    The core multiplies the consumers' columns by them, and divides the producer's channels.
    """


@_hookspec(firstresult=True)
def bitlathe_clip_block(block: Block) -> Mapping[str, Tensor] | None:
    """After all rescaling: weights for the algorithm to round in place of those layers' own.

    The float model, which an algorithm may compare with, keeps the originals.
    """


@_hookspec(firstresult=True)
def bitlathe_tune_model(network: Network) -> None:
    """After the last block: pass better scales, offsets and vectors to `network.keep`."""


# Allocators


@_hookspec(firstresult=True)
def bitlathe_measure_block(
    block: Block,
    schemes: Mapping[str, Sequence[Scheme]],
    gradients: Callable[[int], dict[str, Tensor]],
    calibrated: bool,
) -> Mapping[str, Mapping[Scheme, float]]:
    """Estimate the loss that each of `schemes` would cause in each layer, by layer name.

    Blocks come from the last to the first, in the float model. `gradients(batch)` gives each
    layer's gradient of the log-likelihood of tokens sampled from the model's own predictions.
    `calibrated` says whether the run's algorithm sees data, and so can make up for errors.
    """


@_hookspec(firstresult=True)
def bitlathe_allocate(
    choices: Sequence[Choice], losses: Mapping[str, Mapping[Scheme, float]], budget: int
) -> list[Scheme]:
    """One scheme for each choice, with sizes that add up to at most `budget` bytes."""


# Packers


@_hookspec(firstresult=True)
def bitlathe_read_config(document: Mapping[str, Any]) -> Reading | None:
    """Read a config or recipe of this format's dialect. Return None for anything else."""


@_hookspec(firstresult=True)
def bitlathe_mix_layers(plan: Plan) -> list[PlannedLayer] | None:
    """Optional. The plan's layers with the format's own changes of scheme, and their reasons.

    Such as those of `plan.recipe.mix`, or a fallback for a width that a number type cannot hold.
    """


@_hookspec(firstresult=True)
def bitlathe_write_config(plan: Plan) -> dict[str, Any]:
    """The `quantization_config` that declares the planned layers. Later hooks get it back."""


@_hookspec(firstresult=True)
def bitlathe_write_model_config(
    plan: Plan, model_config: Mapping[str, Any], config: Mapping[str, Any]
) -> dict[str, Any] | None:
    """Optional. What config.json holds beside `config`, if not the source's `model_config`."""


@_hookspec(firstresult=True)
def bitlathe_remark(plan: Plan) -> list[str] | None:
    """Optional, and for steps too. Notes for the user on the plan. Raise to refuse it."""


@_hookspec(firstresult=True)
def bitlathe_add_tensors(plan: Plan) -> dict[str, Tensor] | None:
    """Optional. Small tensors that follow from the plan alone, by their stored names."""


@_hookspec(firstresult=True)
def bitlathe_name_layer(layer: LayerSpec) -> str | None:
    """Optional. The name to store a layer under, where it is not `layer.disk_name`."""


@_hookspec(firstresult=True)
def bitlathe_describe_tensors(
    shape: tuple[int, int], scheme: Scheme, limits: GridLimits, config: Mapping[str, Any]
) -> dict[str, TensorSpec]:
    """The tensors that replace an [out, in] weight, by suffix. The first holds the codes."""


@_hookspec(firstresult=True)
def bitlathe_pack(
    weight: QuantizedWeight, limits: GridLimits, config: Mapping[str, Any]
) -> dict[str, Tensor]:
    """Encode `weight` as the tensors described above."""


@_hookspec(firstresult=True)
def bitlathe_unpack(
    tensors: Mapping[str, Tensor], shape: tuple[int, int], scheme: Scheme, config: Mapping[str, Any]
) -> QuantizedWeight:
    """The exact inverse of packing. The core checks that on every layer of every run."""


@_hookspec(firstresult=True)
def bitlathe_find_packed(
    specs: Mapping[str, TensorSpec], config: Mapping[str, Any]
) -> Collection[str] | None:
    """Optional. The stored names of the layers that a checkpoint with these tensors holds packed.

    By default they are those with the first of the described tensors. A format that calls its
    codes `weight` must say.
    """


@_hookspec(firstresult=True)
def bitlathe_check_runtimes(plan: Plan, config: Mapping[str, Any]) -> list[Runtime] | None:
    """Optional. Which runtimes will load the planned checkpoint, and if not, why."""


@_hookspec(firstresult=True)
def bitlathe_start_runtime(
    runtime: Runtime, folder: Path, plan: Plan, trust_remote_code: bool
) -> AbstractContextManager[RunningModel] | None:
    """Optional. The checkpoint in `folder`, loaded by one of the runtimes above, for `verify`.

    None if this packer cannot run that one. If it is not installed, raise `MissingRuntimeError`.
    """


@_hookspec(firstresult=True)
def bitlathe_count_splits(plan: Plan) -> list[int] | None:
    """Optional, and for adapters too. The numbers of GPUs that a server can split it over."""


# Packers whose capabilities include activations


@_hookspec(firstresult=True)
def bitlathe_pack_range(
    low: Tensor,
    high: Tensor,
    role: Literal["input", "key", "value"],
    scheme: Activations,
    limits: GridLimits,
) -> dict[str, Tensor]:
    """The tensors that store a static range, by suffix. Its ends are [heads], or else [1]."""


@_hookspec(firstresult=True)
def bitlathe_round_activations(
    values: Tensor,
    role: Literal["input", "key", "value"],
    scheme: Activations,
    stored: Mapping[str, Tensor],
) -> Tensor:
    """Round float32 `values` as a runtime does. `stored` is from above, or empty if dynamic.

    Inputs are [..., channels]. Keys and values are [batch, heads, tokens, channels].
    """


# Packers whose manifest names a container


@_hookspec(firstresult=True)
def bitlathe_write_container(plan: Plan, tensors: StoredTensors, path: Path) -> None:
    """Write the packed and the float tensors, in any order and under any names, to `path`."""


@_hookspec(firstresult=True)
def bitlathe_open_container(path: Path, config: Mapping[str, Any], model: Any) -> StoredTensors:
    """The tensors in `path` as they were packed, under names that the skeleton `model` knows."""


@_hookspec(firstresult=True)
def bitlathe_name_container(plan: Plan) -> str | None:
    """Optional. Another name for the file, which the manifest's `container_pattern` matches."""


@_hookspec(firstresult=True)
def bitlathe_describe_container(path: Path) -> dict[str, Any] | None:
    """Optional. A config.json for this file, so that it can be read without a folder."""


@_hookspec(firstresult=True)
def bitlathe_measure_container(plan: Plan, specs: Mapping[str, TensorSpec]) -> int | None:
    """Optional. The bytes that these tensors will take, if the container changes that."""


# Listeners, and any other plugin of the run


@_hookspec
def bitlathe_run_started(plan: Plan) -> None:
    """The plan has passed its checks. No weight has been read."""


@_hookspec
def bitlathe_notice(message: str) -> None:
    """Something that the user should know, such as a fallback."""


@_hookspec
def bitlathe_block_finished(name: str, finished: int, total: int, resumed: bool) -> None:
    """A block is safely on disk. With `resumed`, an earlier attempt had quantized it."""


@_hookspec
def bitlathe_checkpoint_staged(
    result: Result,
    folder: Path,
    trust_remote_code: bool,
    disabled: list[str],
    score: Callable[..., Quality],
) -> Quality | None:
    """A verified checkpoint waits in `folder` to be moved to `result.output`. Add files now.

    The next two arguments are the user's, for a listener that opens the checkpoint. `score(n)`
    compares it with its source on n held-out sequences, and `score(n, length)` on shorter ones.
    The run reports a score that is returned, and does not publish a ruined one unless forced.
    """


@_hookspec
def bitlathe_run_finished(result: Result) -> None:
    """The checkpoint is complete and verified."""
