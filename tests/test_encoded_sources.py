"""Sources whose tensors are encoded or renamed are read as the tools that wrote them read them."""

import shutil

import pytest
import tiny
import torch
import transformers
from loras import assert_runs_as, bitsandbytes, float_model, load
from outputs import edit_json, edit_tensors, files, tensors
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import bitlathe
from bitlathe.errors import ModelError

UP = "model.layers.1.mlp.up_proj"
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}


@pytest.mark.parametrize(
    ("family", "dtype", "settings"),
    [
        ("llama", torch.bfloat16, NF4 | {"bnb_4bit_use_double_quant": True}),
        ("llama", torch.float16, {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4"}),
        ("llama", torch.bfloat16, NF4 | {"bnb_4bit_quant_storage": "bfloat16"}),
        ("llava", torch.float32, NF4 | {"llm_int8_skip_modules": ["lm_head", "o_proj"]}),
        ("gpt2", torch.float32, NF4),
        ("llama", torch.float32, {"load_in_8bit": True}),
    ],
    ids=["double", "fp4", "stored as floats", "in part", "Conv1D", "int8"],
)
def test_bitsandbytes_is_decoded_as_it_decodes_itself(family, dtype, settings, saved, tmp_path):
    quantization = transformers.BitsAndBytesConfig(**settings)
    model = load(saved(family), quantization_config=quantization, dtype=dtype, device_map="cpu")
    ours, count = float_model(tiny.save(model, tmp_path)), 0
    for name, weight in model.named_parameters():
        expected = weight.data
        if isinstance(weight, bitsandbytes.nn.Params4bit):
            expected = bitsandbytes.functional.dequantize_4bit(weight.data, weight.quant_state)
            expected = expected.T if family == "gpt2" else expected
        elif isinstance(weight, bitsandbytes.nn.Int8Params):
            expected = bitsandbytes.functional.int8_vectorwise_dequant(weight.data, weight.SCB)
        count += type(weight) is not torch.nn.Parameter
        assert ours.get_parameter(name).dist(expected.float()) <= 1e-4 * expected.float().norm()
    assert count >= 8


def test_a_bitsandbytes_source_leaves_nothing_of_its_own_in_the_output(llama, run, tmp_path):
    quantization = transformers.BitsAndBytesConfig(**NF4)
    packed = tiny.save(load(llama, quantization_config=quantization), tmp_path / "packed")
    result, expected = run(packed), run(tiny.save(float_model(packed), tmp_path / "plain"))
    assert files(result.output)["model.safetensors"] == files(expected.output)["model.safetensors"]
    assert any("stored quantized" in note for note in result.plan.notes)
    for lost in (f"{UP}.weight.absmax", f"{UP}.weight.quant_state.bitsandbytes__nf4"):
        edit_tensors(packed, lambda stored, lost=lost: stored.pop(lost))
        with pytest.raises(ModelError, match=f"{UP}.weight.* is missing or damaged"):
            bitlathe.plan(packed)


def as_fp8(folder, block, encode, **declared):
    """transformers quantizes to FP8 only on a GPU, so this stores what it would."""

    def quantize(stored):
        for name in [name for name in stored if name.endswith("proj.weight")]:
            weight = stored[name]
            rows, columns = block or weight.shape
            tiles = weight.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
            scales = (tiles.abs().amax((1, 3), keepdim=True) / 448).log2().ceil().exp2()
            stored[name] = (tiles / scales).view(weight.shape).to(torch.float8_e4m3fn)
            stored[f"{name}_scale_inv"] = encode(scales[:, 0, :, 0].contiguous())
            if not block:
                stored[name.replace(".weight", ".activation_scale")] = torch.tensor(0.1)

    edit_tensors(folder, quantize)
    declared |= {"quant_method": "fp8", "weight_block_size": block}
    edit_json(folder / "config.json", lambda config: config.update(quantization_config=declared))


@pytest.mark.parametrize(
    ("block", "encode"),
    [
        ([32, 32], lambda scales: (scales.log2() + 127).byte()),
        ([1, 32], lambda scales: scales.to(torch.float8_e8m0fnu)),
        (None, lambda scales: scales.bfloat16().reshape(())),
        (None, lambda scales: scales.reshape(1)),
    ],
    ids=["uint8 exponents", "E8M0", "one scale", "one scale in a list"],
)
def test_fp8_is_decoded_as_transformers_decodes_it(block, encode, llama, own_llama, run):
    as_fp8(own_llama, block, encode, activation_scheme="dynamic" if block else "static")
    decoded = transformers.FineGrainedFP8Config(dequantize=True)
    theirs = load(own_llama, quantization_config=decoded, dtype=torch.float32)
    original = tensors(llama)[f"{UP}.weight"]
    assert theirs.get_parameter(f"{UP}.weight").dist(original) < 0.05 * original.norm()
    assert_runs_as(theirs, own_llama)
    assert tensors(run(own_llama).output).keys() == tensors(run(llama).output).keys()


def test_fp8_scales_under_the_names_of_servers_are_decoded(own_llama, tmp_path):
    as_fp8(own_llama, None, lambda scales: scales.reshape(()))
    renamed = shutil.copytree(own_llama, tmp_path / "renamed")

    def rename(stored):
        for name in list(stored):
            new = name.replace("_scale_inv", "_scale").replace("activation_scale", "input_scale")
            stored[new] = stored.pop(name)

    edit_tensors(renamed, rename)
    assert_runs_as(float_model(own_llama), renamed)


def compiled(model):
    return torch.compile(model, backend="eager")


def checkpointed(model):
    """Each block by itself."""
    for number, block in enumerate(model.model.layers):
        model.model.layers[number] = checkpoint_wrapper(compiled(block))
    return model


@pytest.mark.parametrize("wrap", [compiled, checkpointed, torch.nn.DataParallel])
@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_a_model_that_was_saved_in_a_wrapper_is_read(wrap, family, saved, run, tmp_path):
    source = shutil.copytree(saved(family), tmp_path / "source")
    state = {name: t.clone() for name, t in wrap(load(source)).state_dict().items()}
    assert not state.keys() >= tensors(source).keys()
    edit_tensors(source, lambda stored: (stored.clear(), stored.update(state)))
    assert_runs_as(load(saved(family)), source)
    ours, expected = (tensors(run(folder).output) for folder in (source, saved(family)))
    assert all(ours[name].equal(tensor) for name, tensor in expected.items())
    assert ours.keys() - expected.keys() <= {"lm_head.weight"}


def test_two_names_for_one_parameter_are_refused(own_llama):
    edit_tensors(
        own_llama, lambda stored: stored.update({"_orig_mod.lm_head.weight": torch.ones(1)})
    )
    with pytest.raises(ModelError, match="holds both"):
        bitlathe.plan(own_llama)
