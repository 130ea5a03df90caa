"""Source models in every form, and broken ones."""

import json
import shutil
from fractions import Fraction

import pytest
import tiny
import torch
import transformers
from outputs import edit_json, edit_tensors, files, tensors

import bitlathe
from bitlathe._model.files import Access
from bitlathe._model.source import open_files
from bitlathe._plugins.selection import Plugins
from bitlathe.errors import ModelError

UP = "model.layers.1.mlp.up_proj"


def weights(result):
    return files(result.output)["model.safetensors"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_sharded_or_pickled_makes_no_difference(dtype, run, tmp_path):
    model = tiny.build().to(dtype)
    whole = tiny.save(model, tmp_path / "whole")
    expected = run(whole, algo="gptq")
    assert tensors(expected.output)["model.embed_tokens.weight"].dtype == dtype
    assert weights(
        run(tiny.save(model, tmp_path / "shards", max_shard_size="40KB"), algo="gptq")
    ) == weights(expected)
    (whole / "model.safetensors").unlink()
    for zipped in (True, False):
        torch.save(
            model.state_dict(), whole / "pytorch_model.bin", _use_new_zipfile_serialization=zipped
        )
        assert files(run(whole, algo="gptq").output).keys() == files(expected.output).keys()
        assert weights(run(whole, algo="gptq")) == weights(expected)


def test_a_sharded_output(llama, run, readers, monkeypatch):
    monkeypatch.setattr("bitlathe._checkpoint.shards.MAX_SHARD_BYTES", 50_000)
    result = run(llama)
    assert len(list(result.output.glob("model-0000*-of-*.safetensors"))) > 2
    assert readers.fault(result) is None


def test_fp8_is_dequantized_with_its_ragged_block_scales(run, tmp_path):
    model, scaled = tiny.build().bfloat16(), {}
    for name, weight in model.named_parameters():
        if name.endswith("proj.weight"):
            scales = 0.001 + 0.002 * torch.rand([-(-size // 48) for size in weight.shape])
            spread = torch.kron(scales, torch.ones(48, 48))[: weight.shape[0], : weight.shape[1]]
            scaled[name], scaled[f"{name}_scale_inv"] = (
                (weight / spread).to(torch.float8_e4m3fn),
                scales,
            )
            weight.copy_(scaled[name].float() * spread)
    plain, fp8 = tiny.save(model, tmp_path / "plain"), tiny.save(model, tmp_path / "fp8")
    edit_tensors(fp8, lambda stored: stored.update(scaled))
    declared = {"quant_method": "fp8", "weight_block_size": [48, 48]}
    edit_json(fp8 / "config.json", lambda config: config.update(quantization_config=declared))
    assert weights(run(fp8, ignore=["o_proj"])) == weights(run(plain, ignore=["o_proj"]))

    edit_tensors(fp8, lambda stored: stored.pop(f"{UP}.weight_scale_inv"))
    with pytest.raises(ModelError, match=f"{UP}.weight has no scales"):
        run(fp8)


def test_a_packed_source_is_refused(llama, run):
    with pytest.raises(ModelError, match=r"already quantized \(gptq\)"):
        run(run(llama, format="auto_gptq").output)


@pytest.mark.parametrize("format", ["auto_round", "auto_gptq", "compressed_tensors"])
def test_nothing_is_lost_and_nothing_stale_is_copied(format, run, tmp_path):
    source = tiny.save(tiny.build(tie_word_embeddings=True), tmp_path / "source")
    extra = {
        "mtp.fc.weight": torch.randn(64, 64),
        "model.layers.2.mlp.up_proj.weight": torch.randn(128, 64),
    }
    edit_tensors(source, lambda stored: stored.update(extra))
    side = ["LICENSE", "preprocessor_config.json", "additional_chat_templates/tools.jinja"]
    stale = ["pytorch_model.bin", "original/params.json", "original/consolidated.pth", ".git/HEAD"]
    for name in side + stale:
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_bytes(b"{}\r\n")
    # transformers refuses to save this one.
    settings = {"do_sample": False, "temperature": 0.1, "eos_token_id": tiny.EOS}
    (source / "generation_config.json").write_text(json.dumps(settings))

    output = run(source, algo="gptq", format=format).output
    before, after = files(source), files(output)
    copied = before.keys() - {*stale, "config.json", "model.safetensors"}
    assert all(before[name] == after[name] for name in copied) and not after.keys() & stale
    old, new = tensors(source), tensors(output)
    assert all(torch.equal(new[k], old[k]) for k in old if k in extra or "proj" not in k)
    assert "lm_head.weight" not in new
    config = json.loads(after["config.json"])
    declared = json.dumps(config.pop("quantization_config")).replace("\\", "")
    assert config == json.loads(before["config.json"])
    assert all(name.removesuffix(".weight") in declared for name in extra)
    loaded = bitlathe.load(output, device="cpu")
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight


@pytest.mark.parametrize("algo", ["rtn", "gptq", "lathe", "autoround"])
@pytest.mark.parametrize("format", ["auto_round", "auto_gptq"])
def test_awkward_weights_stay_right(algo, format, run, tmp_path, readers):
    model = tiny.build()
    weight = model.get_parameter(f"{UP}.weight")
    weight[0], weight[1], weight[2] = 0, weight[1].abs(), 1e-8 * weight[2].sign()
    brief = {"iters": 3} if algo == "autoround" else {}
    result = run(
        tiny.save(model, tmp_path / "source"), algo=algo, format=format, asym=True, **brief
    )
    ours = bitlathe.load(result.output, device="cpu").get_parameter(f"{UP}.weight")
    assert ours[[0, 2]].abs().max() < 1e-4
    assert (ours[1] - weight[1]).norm() < 0.2 * weight[1].norm()
    assert readers.fault(result) is None


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("name", [f"{UP}.weight", "model.embed_tokens.weight", "lm_head.weight"])
def test_a_non_finite_weight_is_named(name, value, own_llama, run):
    edit_tensors(own_llama, lambda stored: stored[name][3, 3:4].fill_(value))
    with pytest.raises(ModelError, match=f"{name} .* NaN or infinity"):
        run(own_llama)


@pytest.mark.parametrize("algo", ["gptq", "autoround"])
def test_a_non_finite_activation_is_named(algo, own_llama, run):
    edit_tensors(
        own_llama,
        lambda stored: stored["model.layers.1.post_attention_layernorm.weight"].fill_(3e38),
    )
    with pytest.raises(ModelError, match=r"model\.layers\.1.* NaN or infinity"):
        run(own_llama, algo=algo, **({"iters": 1} if algo == "autoround" else {}))


def point_index_at(target):
    def change(folder):
        edit_json(
            folder / "model.safetensors.index.json",
            lambda i: i["weight_map"].update({"lm_head.weight": target}),
        )

    return change


def first_shard(folder):
    return min(folder.glob("model-*.safetensors"))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (
            lambda f: first_shard(f).write_bytes(first_shard(f).read_bytes()[:-9]),
            "truncated or damaged.*again",
        ),
        (lambda f: first_shard(f).unlink(), "lacks the shard model-00001.*again"),
        (lambda f: (f / "model.safetensors.index.json").unlink(), "has no model.safetensors"),
        (point_index_at("../elsewhere.safetensors"), "points outside"),
        (point_index_at("/elsewhere.safetensors"), "points outside"),
        (lambda f: (f / "config.json").unlink(), "no config.json"),
        (lambda f: (f / "config.json").write_text("{"), "not readable JSON"),
        (
            lambda f: edit_json(f / "config.json", lambda c: c.update(model_type="novel")),
            "upgrade transformers",
        ),
        (
            lambda f: edit_json(f / "config.json", lambda c: c.update(num_hidden_layers=3)),
            r"layers\.2.* is missing",
        ),
        (
            lambda f: edit_json(f / "config.json", lambda c: c.update(intermediate_size=64)),
            "has shape",
        ),
    ],
)
def test_a_broken_folder_gets_one_sentence(damage, cause, tmp_path):
    source = tiny.save(tiny.build(), tmp_path, max_shard_size="100KB")
    damage(source)
    with pytest.raises(ModelError, match=cause) as caught:
        bitlathe.plan(source)
    assert "\n" not in str(caught.value)


def test_a_pickle_with_objects_is_not_loaded(own_llama):
    (own_llama / "model.safetensors").unlink()
    torch.save({"a": Fraction(1, 2)}, own_llama / "pytorch_model.bin")
    with pytest.raises(ModelError, match="not safe to load"):
        bitlathe.plan(own_llama)


@pytest.mark.parametrize("model_type", ["vit", "wav2vec2"])
def test_a_model_that_reads_no_text_is_refused(model_type, own_llama):
    transformers.AutoConfig.for_model(model_type).save_pretrained(own_llama)
    with pytest.raises(ModelError, match=r"not a decoder-only|no language model"):
        bitlathe.plan(own_llama)


def test_remote_code_runs_only_when_trusted(own_llama, run, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules")
    )
    (own_llama / "own.py").write_text(
        "from pathlib import Path\nfrom transformers import LlamaConfig, LlamaForCausalLM\n"
        f"Path({str(tmp_path / 'ran')!r}).touch()\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
        "class Own(LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.Own"}
    edit_json(own_llama / "config.json", lambda c: c.update(model_type="own", auto_map=classes))
    with pytest.raises(ModelError, match="--trust-remote-code"):
        run(own_llama, algo="gptq")
    assert not (tmp_path / "ran").exists()
    output = run(own_llama, algo="gptq", trust_remote_code=True).output
    assert type(bitlathe.load(output, trust_remote_code=True)).__name__ == "Own"


def test_mxfp4_experts_are_read_as_transformers_reads_them(saved, run, tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    packed, plain = (shutil.copytree(saved("gpt_oss"), tmp_path / name) for name in "ab")
    generator, decoded = torch.Generator().manual_seed(0), {}

    def pack(stored):
        for name in [name for name in stored if name.endswith(("gate_up_proj", "down_proj"))]:
            experts, inputs, outputs = stored.pop(name).shape
            shape = experts, outputs, inputs // 32
            codes = torch.randint(256, (*shape, 16), generator=generator).byte()
            exponents = torch.randint(119, 124, shape, generator=generator).byte()
            stored |= {f"{name}_blocks": codes, f"{name}_scales": exponents}
            decoded[name] = convert_moe_packed_tensors(codes, exponents)

    edit_tensors(packed, pack)
    edit_tensors(plain, lambda stored: stored.update(decoded))
    edit_json(
        packed / "config.json", lambda c: c.update(quantization_config={"quant_method": "mxfp4"})
    )
    ours, theirs = (
        files(run(folder, algo="gptq", force=True).output) for folder in (packed, plain)
    )
    assert all(ours[name] == theirs[name] for name in ("model.safetensors", "config.json"))

    edit_tensors(packed, lambda stored: stored.pop("model.layers.0.mlp.experts.down_proj_scales"))
    with pytest.raises(ModelError, match="down_proj_scales are no MXFP4"):
        bitlathe.plan(packed)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "mixtral", "llava"])
def test_a_model_object_gives_what_its_folder_gives(family, saved, run):
    model = tiny.auto_class(tiny.config(family)).from_pretrained(saved(family))
    before = {name: (t.data_ptr(), t.clone()) for name, t in model.state_dict().items()}
    config = model.config.to_json_string()
    result, expected = (
        run(each, algo="lathe", report_samples=1) for each in (model, saved(family))
    )
    ours, theirs = files(result.output), files(expected.output)
    assert all(ours[name] == theirs[name] for name in ("model.safetensors", "tokenizer.json"))
    assert result.quality.kl_divergence == expected.quality.kl_divergence
    again = bitlathe.evaluate(result.output, source=model, nsamples=1, device="cpu")
    assert again.kl_divergence == expected.quality.kl_divergence
    for name, tensor in model.state_dict().items():
        assert tensor.data_ptr() == before[name][0] and tensor.equal(before[name][1])
    assert model.config.to_json_string() == config


def test_a_model_object_is_not_copied_and_takes_a_tokenizer(run):
    model = tiny.build()
    stored = open_files(model, Access(), Plugins([]))
    assert stored.read("lm_head.weight").data_ptr() == model.lm_head.weight.data_ptr()
    assert any("no tokenizer" in note for note in bitlathe.plan(model).notes)
    output = run(model, tokenizer=tiny.tokenizer()).output
    assert transformers.AutoTokenizer.from_pretrained(output)("a").input_ids[0] == tiny.BOS
    with pytest.raises(ModelError, match="offloaded"):
        bitlathe.plan(model.to("meta"))
    with pytest.raises(ModelError, match="not a Linear"):
        bitlathe.plan(model.lm_head)


def test_a_model_object_is_kept_apart_from_its_folder(own_llama, run):
    model = transformers.AutoModelForCausalLM.from_pretrained(own_llama)
    with pytest.raises(bitlathe.errors.OutputError, match="source"):
        run(model, own_llama, overwrite=True)
    with pytest.raises(ModelError, match="made from different models"):
        bitlathe.compare([run(each).output for each in (model, own_llama)])
