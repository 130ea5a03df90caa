"""Codes move between formats unchanged, or else the change is refused or reported."""

import itertools

import pytest
import tiny
import torch
from outputs import Recorder, edit_tensors, files

import bitlathe
from bitlathe.errors import ModelError, OutputError, RecipeError

FORMATS = ["auto_gptq", "auto_round", "auto_awq", "compressed_tensors"]


@pytest.fixture
def convert(tmp_path):
    numbers = itertools.count()
    return lambda folder, format, **options: bitlathe.convert(
        folder, tmp_path / f"converted-{next(numbers)}", format=format, quiet=True, **options
    )


def weights(folder):
    return bitlathe.load(folder, device="cpu").state_dict()


def same_weights(one, other):
    return all(map(torch.equal, weights(one).values(), weights(other).values()))


@pytest.mark.parametrize("asym", [False, True])
@pytest.mark.parametrize("origin", FORMATS)
def test_every_direction_is_exact(origin, asym, run, convert, tmp_path):
    source = tiny.save(tiny.build("qwen2").half(), tmp_path / "source")
    start = run(source, format=origin, asym=asym, ignore=["layers.0.mlp"], force=True).output
    for format in FORMATS:
        result = convert(start, format, force=True)
        assert same_weights(start, result.output)
        assert {scheme.symmetric for scheme in result.plan.schemes} == {not asym}
        back = convert(result.output, origin, force=True).output
        assert files(back)["model.safetensors"] == files(start)["model.safetensors"]


@pytest.mark.parametrize(
    ("family", "origin", "format"),
    [
        ("mixtral", "auto_round", "compressed_tensors"),
        ("mixtral", "compressed_tensors", "auto_round"),
        ("gpt_oss", "auto_gptq", "auto_round"),
        ("llava", "compressed_tensors", "auto_awq"),
    ],
)
def test_readers_load_the_result(family, origin, format, saved, run, convert, readers):
    start = run(saved(family), format=origin).output
    result = convert(start, format, lossy=True)
    assert readers.fault(result) is None
    pairs = zip(weights(start).values(), weights(result.output).values(), strict=True)
    assert all(torch.allclose(*pair, rtol=1e-3) for pair in pairs)


def test_another_tools_checkpoint(llama, run, convert):
    start = run(llama).output
    (start / "bitlathe.json").unlink()
    output = convert(start, "auto_gptq").output
    with pytest.raises(ModelError, match="--source"):
        bitlathe.evaluate(output)
    assert bitlathe.evaluate(output, source=llama, nsamples=1).kl_divergence > 0


def test_scales_of_another_type_need_the_flag(run, convert, tmp_path):
    start = run(tiny.save(tiny.build().bfloat16(), tmp_path / "source"), observer="mse").output
    with pytest.raises(RecipeError, match="scales rounded to bfloat16: pass --lossy"):
        convert(start, "compressed_tensors")
    assert not list(tmp_path.glob("converted-*"))
    result = convert(start, "compressed_tensors", lossy=True)
    assert len(result.notes["scales rounded to bfloat16"]) == 14
    assert 0 < max(result.weight_errors.values()) < 2**-8


def test_a_zero_point_of_zero(own_llama, run, convert):
    edit_tensors(own_llama, lambda stored: stored["model.layers.0.mlp.up_proj.weight"][0].abs_())
    start = run(own_llama, asym=True).output
    with pytest.raises(RecipeError, match=r"up_proj only with its zero points raised"):
        convert(start, "auto_gptq")
    assert same_weights(start, convert(start, "auto_gptq", checkpoint_format="gptq_v2").output)
    assert list(convert(start, "auto_gptq", lossy=True).weight_errors) == [
        "model.layers.0.mlp.up_proj"
    ]


@pytest.mark.parametrize(
    ("options", "format", "words"),
    [
        ({"bits": 3}, "auto_awq", "3-bit"),
        ({"layer": "mlp:group_size=32"}, "auto_awq", "differ in scheme"),
        ({"format": "compressed_tensors", "bits": 5}, "auto_round", "5-bit"),
        (
            {"algo": "gptq", "format": "auto_gptq", "actorder": "dynamic"},
            "auto_round",
            "group index",
        ),
    ],
)
def test_what_no_flag_can_fit(options, format, words, llama, run, convert):
    with pytest.raises(RecipeError, match=words):
        convert(run(llama, **options).output, format, lossy=True)


def test_several_formats_from_one_run(run, tmp_path, readers):
    source = tiny.save(tiny.build().bfloat16(), tmp_path / "source")
    options = {"algo": "autoround", "iters": 3, "asym": True, "format": ",".join(FORMATS)}
    with pytest.raises(KeyboardInterrupt):
        run(source, tmp_path / "out", listeners=[Recorder(1)], **options)
    result = run(source, tmp_path / "out", **options)
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == sorted(FORMATS)
    assert all(same_weights(result.output, other.output) for other in result.others)
    assert readers.fault(result.others[-1]) is None
    assert files(tmp_path / "out") == files(run(source, **options).output.parent)


def test_awqs_activation_scales_are_not_ignored(llama, run, convert):
    start = run(llama, format="auto_awq").output
    edit_tensors(
        start, lambda stored: stored.update({"model.layers.0.mlp.act.scales": torch.ones(128)})
    )
    with pytest.raises(ModelError, match=r"belong to no packed layer.*act\.scales"):
        convert(start, "auto_gptq")


def test_several_formats_do_not_go_beside_an_old_model(llama, run):
    with pytest.raises(OutputError, match="holds a model"):
        run(llama, run(llama).output, format="auto_gptq,auto_awq", overwrite=True)
