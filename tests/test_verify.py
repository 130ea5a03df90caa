"""`verify` finds each kind of fault, and `evaluate` measures what it says."""

import pytest
import tiny
import torch
from outputs import edit_json, edit_tensors

import bitlathe
from bitlathe.errors import ModelError

UP = "model.layers.1.mlp.up_proj"


def config(**changes):
    return lambda f: edit_json(
        f / "config.json", lambda c: c["quantization_config"].update(changes)
    )


def stored(change):
    return lambda folder: edit_tensors(folder, change)


@pytest.mark.parametrize(
    ("format", "damage", "cause"),
    [
        ("auto_round", config(bits=8), "do not fit the declared scheme"),
        ("auto_round", config(group_size=64), "do not fit the declared scheme"),
        ("auto_round", config(packing_format="auto_round"), "wrong convention"),
        ("auto_round", config(block_name_to_quantize="model.layers.0"), "declares them float"),
        ("auto_round", config(extra_config={"lm_head": {"bits": 4}}), "not packed: lm_head"),
        (
            "auto_round",
            stored(lambda t: t[f"{UP}.scales"][0, :1].fill_(torch.nan)),
            f"NaN or infinite: {UP}",
        ),
        ("auto_round", stored(lambda t: t[f"{UP}.scales"].zero_()), "All scales are zero"),
        ("auto_round", stored(lambda t: t.pop(f"{UP}.qzeros")), f"{UP}.qzeros is missing"),
        (
            "auto_round",
            stored(lambda t: t.pop("model.norm.weight")),
            "model.norm.weight is missing",
        ),
        (
            "auto_round",
            stored(lambda t: t["model.norm.weight"].fill_(torch.inf)),
            "NaN or infinity: model.norm",
        ),
        ("auto_gptq", config(checkpoint_format="gptq_v2"), "wrong convention"),
        ("auto_gptq", stored(lambda t: t[f"{UP}.g_idx"].add_(7)), "out of range"),
        ("auto_gptq", stored(lambda t: t[f"{UP}.g_idx"].copy_(torch.arange(64) % 2)), "reordered"),
        ("compressed_tensors", config(ignore=[]), "not packed: lm_head"),
    ],
)
def test_faults(format, damage, cause, llama, run):
    output = run(llama, format=format, group_size=32).output
    assert bitlathe.verify(output).problems == []
    damage(output)
    assert cause in " ".join(bitlathe.verify(output).problems)


def test_an_incomplete_index(llama, run, monkeypatch):
    monkeypatch.setattr("bitlathe._checkpoint.shards.MAX_SHARD_BYTES", 100_000)
    output = run(llama).output
    edit_json(
        output / "model.safetensors.index.json", lambda i: i["weight_map"].pop(f"{UP}.scales")
    )
    assert bitlathe.verify(output).problems == [f"The index omits or misplaces {UP}.scales."]


def test_fused_sets_are_a_warning(llama, run):
    verdict = bitlathe.verify(run(llama, ignore=["k_proj"], force=True).output)
    assert not verdict.problems and "qkv_proj" in verdict.warnings[0]


def test_another_tools_checkpoint(tmp_path):
    from compressed_tensors import quantization
    from compressed_tensors.compressors import ModelCompressor

    model = tiny.build()
    weights = {"num_bits": 8, "group_size": 32, "symmetric": True, "strategy": "group"}
    groups = {"all": quantization.QuantizationScheme(targets=["Linear"], weights=weights)}
    quantization.apply_quantization_config(
        model, quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    )
    for name, parameter in model.named_parameters():
        if name.endswith("weight_scale"):
            parameter.fill_(2**-8)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    tiny.save(model, tmp_path)
    compressor.update_config(str(tmp_path))

    verdict = bitlathe.verify(tmp_path)
    assert (verdict.format, verdict.packed_layers, verdict.problems) == (
        "compressed_tensors",
        14,
        [],
    )
    original = tiny.build().get_parameter(f"{UP}.weight")
    assert torch.equal(
        bitlathe.load(tmp_path, device="cpu").get_parameter(f"{UP}.weight"),
        (original * 256).round() / 256,
    )
    with pytest.raises(ModelError, match="pass --source"):
        bitlathe.evaluate(tmp_path)


def test_what_is_no_checkpoint(llama, run):
    with pytest.raises(ModelError, match="not quantized"):
        bitlathe.verify(llama)
    output = run(llama).output
    config(quant_method="bitsandbytes")(output)
    with pytest.raises(ModelError, match=r"No installed packer.*bitsandbytes"):
        bitlathe.load(output)


@pytest.mark.parametrize("family", ["llama", "granitemoe"])
def test_evaluate_equals_the_definitions(family, saved, run):
    output, ids = run(saved(family)).output, tiny.token_rows(3, 100)
    quality = bitlathe.evaluate(output, dataset=ids, seqlen=100, device="cpu")
    source, ours = (
        tiny.build(family)(ids, labels=ids),
        bitlathe.load(output, device="cpu")(ids, labels=ids),
    )
    p, q = (result.logits[:, :-1].flatten(0, 1).log_softmax(-1) for result in (source, ours))
    divergence = torch.nn.functional.kl_div(q, p, log_target=True, reduction="batchmean")
    assert quality.tokens == 297
    assert quality.kl_divergence == pytest.approx(float(divergence), rel=1e-3)
    assert quality.perplexity == pytest.approx(float(ours.loss.exp()), rel=1e-4)
    assert quality.source_perplexity == pytest.approx(float(source.loss.exp()), rel=1e-4)
    assert quality.top1_agreement == pytest.approx(
        float((p.argmax(1) == q.argmax(1)).float().mean())
    )


def test_evaluate_notices_a_changed_source(own_llama, run):
    # Or else an equal copy, which another test has quantized, would serve.
    edit_json(own_llama / "config.json", lambda config: config.update(only_copy=True))
    output = run(own_llama).output
    edit_tensors(own_llama, lambda tensors: tensors["model.norm.weight"].add_(1))
    with pytest.raises(ModelError, match="has changed"):
        bitlathe.evaluate(output)
