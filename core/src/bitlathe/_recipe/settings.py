"""The core's own flags, which are also the keyword arguments of `quantize` and `plan`."""

from typing import Any, Literal, Self

from pydantic import ByteSize, Field, model_validator

from bitlathe.manifest import Options

DEFAULT_ALGORITHM = "lathe"
PREFERRED_ALGORITHMS = ("lathe", "autoround", "gptq")
"""Where several algorithms have an option, it selects the first of these that does."""
DEFAULT_FORMAT = "auto_round"
DEFAULT_ALLOCATOR = "fisher"
DEFAULT_RANGE_OBSERVER = "minmax"
NO_WEIGHTS_ALGORITHM = "rtn"
"""With no weight to round, the algorithm only has to cost nothing."""
DEFAULT_BLEND = 0.25
DEFAULT_RUNTIMES = ("transformers", "vLLM")


def _flag(panel: str, metavar: str | None, text: str, default: Any = None) -> Any:
    return Field(default, description=text, json_schema_extra={"panel": panel, "metavar": metavar})


class Settings(Options):
    recipe: Any = _flag(
        "Method",
        "FILE",
        "A recipe or quantization config, or a quantized model's folder or Hub id.",
    )
    algo: str | None = _flag("Method", "NAME", f"The algorithm. Default: {DEFAULT_ALGORITHM}.")
    format: str | None = _flag(
        "Method", "NAME", f"The format, or several joined by commas. Default: {DEFAULT_FORMAT}."
    )
    observer: str | None = _flag("Method", "NAME", "Chooses scales. Default: the algorithm's own.")
    range_observer: str | None = _flag(
        "Method", "NAME", f"Chooses activations' static ranges. Default: {DEFAULT_RANGE_OBSERVER}."
    )
    start: str | None = _flag("Method", "NAME", "An algorithm whose result --algo refines.")
    step: list[Any] | None = _flag(
        "Method", "STEP", "A step, as NAME or NAME:option=value,... Repeatable. Or none."
    )
    effort: Literal["quick", "standard", "best"] | None = _flag(
        "Method", None, "Picks the sample count and the tuning. Default: standard."
    )

    scheme: str | None = _flag("Scheme", "NAME", "A preset: W4A16, FP8_DYNAMIC, Q4_K_M and others.")
    kv_cache: str | None = _flag(
        "Scheme", "NAME", "Such as fp8. Given alone, it leaves the weights in float."
    )
    bits: int | None = _flag(
        "Scheme", "N", "Bits per weight. Default: 4, or 8 for an embedding model."
    )
    group_size: int | None = _flag(
        "Scheme", "N", "Columns per scale; -1 for all. Default: the largest of 128, 64, 32 to fit."
    )
    number_type: str | None = _flag(
        "Scheme", "NAME", "One of the format's number types. Default: its first."
    )
    asym: bool | None = _flag("Scheme", None, "Give each group a zero point of its own.")
    signed_scales: bool | None = _flag(
        "Scheme", None, "Let scales be negative, which is more accurate. Default: on."
    )
    ignore: list[str] = _flag("Scheme", "PATTERN", "Keep matching layers in float.", [])
    layer: list[str] = _flag(
        "Scheme", "RULE", "Such as self_attn:bits=8. Or scheme, algo, group_size, asym.", []
    )
    lm_head: bool | None = _flag("Scheme", None, "Quantize the output layer too.")
    embedding_bits: int | None = _flag(
        "Scheme", "N", "For the embeddings and the output layer; 16 for float. Default: by format."
    )

    target_bits: float | None = _flag(
        "Budget", "X", "Choose schemes that average this many bits a weight, scales included."
    )
    target_size: ByteSize | None = _flag("Budget", "SIZE", "Or fit all the weights in this size.")
    allocator: str | None = _flag("Budget", "NAME", f"Chooses them. Default: {DEFAULT_ALLOCATOR}.")
    runtime: list[str] = _flag(
        "Budget",
        "NAME",
        f"Offer only what it loads. Default: {' and '.join(DEFAULT_RUNTIMES)}.",
        [],
    )

    dataset: Any = _flag(
        "Calibration", "SOURCE", "A data file or Hub data set. Default: the built-in corpus."
    )
    dataset_config: str | None = _flag("Calibration", "NAME", "A Hub data set's config.")
    dataset_split: str | None = _flag("Calibration", "NAME", "Its split. Default: train.")
    dataset_column: str | None = _flag("Calibration", "NAME", "The column to read.")
    blend: float | None = _flag(
        "Calibration", "SHARE", f"Of built-in text beside --dataset. Default: {DEFAULT_BLEND}."
    )
    nsamples: int | None = _flag("Calibration", "N", "Sequences. Default: 128 (GPU), 32 (CPU).")
    seqlen: int | None = _flag("Calibration", "N", "Their length. Default: 2048 (GPU), 512 (CPU).")
    batch_size: int | None = _flag("Calibration", "N", "Per pass. Default: 8 (GPU), 1 (CPU).")
    seed: int | None = _flag("Calibration", "N", "Seeds the tuning. Default: 0.")

    device: str | None = _flag("Run", "DEVICE", "cpu, cuda, cuda:1, mps, xpu. Default: a GPU.")
    max_memory: ByteSize | None = _flag(
        "Run", "SIZE", "RAM for activations; the rest go to disk. Default: half of what is free."
    )
    offload_activations: bool | None = _flag("Run", None, "Keep stored activations off the GPU.")
    lora: Any = _flag("Run", "DIR", "A LoRA to merge into MODEL: a folder or a Hub id.")
    revision: str | None = _flag("Run", "REV", "The Hub model's branch, tag or commit.")
    trust_remote_code: bool = _flag("Run", None, "Run the model's own Python files.", False)
    disable: list[str] = _flag("Run", "NAME", "Leave out an adapter or listener.", [])
    force: bool = _flag("Run", None, "Go on although runtimes would refuse the result.", False)

    @property
    def has_budget(self) -> bool:
        return self.target_bits is not None or self.target_size is not None

    @model_validator(mode="after")
    def _one_way_to_say_each_thing(self) -> Self:
        sizes = [self.bits, self.target_bits, self.target_size]
        if sum(size is not None for size in sizes) > 1:
            raise ValueError("give only one of --bits, --target-bits and --target-size")
        if (self.allocator or self.runtime) and not self.has_budget:
            raise ValueError("--allocator and --runtime need --target-bits or --target-size")
        return self
