"""A LoRA is merged as it is read, to the model that PEFT runs."""

import shlex
import shutil

import peft
import pytest
import tiny
import torch
import transformers
import yaml
from outputs import edit_json, files, tensors

import bitlathe
from bitlathe._checkpoint.load import fill
from bitlathe._model.files import Access
from bitlathe._model.skeleton import build_skeleton
from bitlathe._model.source import open_files, open_model
from bitlathe.errors import BitlatheError, ModelError
from bitlathe.testing._bench import opened

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
IDS = tiny.token_rows(2, 24)
TIED = {"tie_word_embeddings": True}


def fine_tune(base, folder, prepare=lambda model: None, **settings):
    """Saves an adapter with random values. Returns PEFT's model."""
    torch.manual_seed(0)
    model = tiny.auto_class(transformers.AutoConfig.from_pretrained(base)).from_pretrained(base)
    prepare(model)
    settings = {"r": 4, "target_modules": ["q_proj", "down_proj"], **settings}
    tuned = peft.get_peft_model(model, peft.LoraConfig(**settings)).eval()
    for parameter in tuned.parameters():
        if parameter.requires_grad:
            parameter.add_(0.05 * torch.randn_like(parameter))
    tuned.save_pretrained(folder)
    return tuned


def merged_logits(base, folder):
    _, adapters = opened(base)
    stored = open_files(folder, Access(), adapters)
    model = open_model(stored, adapters, runnable=True)
    return fill(build_skeleton(stored, adapters, runnable=True), model, torch.device("cpu"))(
        IDS
    ).logits


@pytest.mark.parametrize(
    ("family", "config", "settings"),
    [
        ("llama", {}, {"use_rslora": True, "lora_alpha": 3}),
        ("llama", {}, {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {r"1\.mlp\.down_proj": 20}}),
        ("llama", {}, {"target_modules": ["embed_tokens"], "modules_to_save": ["lm_head", "norm"]}),
        ("llama", TIED, {"modules_to_save": ["lm_head"]}),
        ("llama", TIED, {"target_modules": ["embed_tokens"]}),
        ("llama", TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("llama", TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("qwen2", {}, {"use_dora": True, "bias": "all"}),
        ("qwen2", {}, {"target_modules": ["v_proj"], "lora_bias": True}),
        ("gpt2", {}, {"target_modules": ["c_proj"], "fan_in_fan_out": True, "use_dora": True}),
        ("llava", {}, {}),
        ("qwen3_moe", {}, {"target_modules": ["q_proj", "gate_proj", "up_proj", "down_proj"]}),
        ("gpt_oss", {}, {"target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"]}),
    ],
    ids=lambda value: ",".join(value) if isinstance(value, dict) else value,
)
def test_the_merged_model_is_the_one_that_peft_runs(family, config, settings, saved, tmp_path):
    base = saved(family, **config)
    expected = fine_tune(base, tmp_path, **settings)(input_ids=IDS).logits
    assert expected.dist(tiny.build(family, **config)(IDS).logits) > 0.01 * expected.norm()
    torch.testing.assert_close(merged_logits(base, tmp_path), expected, atol=2e-4, rtol=2e-4)


def test_every_way_to_name_it_gives_the_bytes_of_pefts_merge(run, tmp_path, readers):
    base = tiny.save(tiny.build().bfloat16(), tmp_path / "base")
    tuned = fine_tune(base, tmp_path / "lora")
    merged = tiny.save(tuned.merge_and_unload(), tmp_path / "merged")
    expected = run(merged, algo="gptq", report_samples=1)
    together = shutil.copytree(base, tmp_path / "together")
    shutil.copytree(tmp_path / "lora", together, dirs_exist_ok=True)
    for model, lora in ((tmp_path / "lora", None), (base, tmp_path / "lora"), (together, None)):
        result = run(model, algo="gptq", lora=lora, report_samples=1)
        written = files(result.output)
        assert written["model.safetensors"] == files(expected.output)["model.safetensors"]
        assert not any("adapter" in name for name in written)
        assert not any(str(tmp_path).encode() in own for own in written.values() if own is not True)
        later = bitlathe.evaluate(result.output, nsamples=1, device="cpu").kl_divergence
        assert later == result.quality.kl_divergence == expected.quality.kl_divergence
    assert readers.fault(result) is None


def test_added_tokens_and_the_adapters_tokenizer_reach_the_output(saved, run, tmp_path):
    def grow(model):
        model.resize_token_embeddings(320, mean_resizing=False)

    base = saved(**TIED)
    expected = fine_tune(base, tmp_path / "lora", grow)(input_ids=IDS).logits
    tiny.tokenizer("{{ messages[0].content }}").save_pretrained(tmp_path / "lora")
    output = run(tmp_path / "lora", bits=8).output
    assert bitlathe.load(output, device="cpu")(IDS).logits.dist(expected) < 0.03 * expected.norm()
    assert (output / "chat_template.jinja").read_text() == "{{ messages[0].content }}"
    assert "lm_head.weight" not in tensors(output)


def test_the_card_of_a_private_fine_tune_claims_no_copy_of_its_base(llama, run, tmp_path):
    base = shutil.copytree(llama, tmp_path / "models--acme--tiny/snapshots/0123abc")
    fine_tune(base, tmp_path / "lora")
    card = (run(tmp_path / "lora").output / "README.md").read_text()
    header = yaml.safe_load(card.split("---")[1])
    assert (header["base_model"], header["base_model_relation"]) == ("acme/tiny", "finetune")
    assert "`lora`, merged into `acme/tiny`" in card


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"peft_type": "IA3"}, "of type IA3"),
        ({"alora_invocation_tokens": [1]}, "activated LoRA"),
        ({"layer_replication": [[0, 1]]}, "replicated layers"),
        ({"init_lora_weights": "pissa_niter_4"}, "began as pissa"),
    ],
)
def test_a_variant_that_cannot_be_merged_is_named(changes, words, llama, tmp_path):
    fine_tune(llama, tmp_path)
    edit_json(tmp_path / "adapter_config.json", lambda settings: settings.update(changes))
    with pytest.raises(ModelError, match=words):
        bitlathe.plan(tmp_path)


def test_a_missing_or_wrong_base_is_named(llama, saved, run, tmp_path):
    tuned = fine_tune(llama, lora := tmp_path / "my lora")
    gone = {"base_model_name_or_path": str(tmp_path / "gone")}
    edit_json(lora / "adapter_config.json", lambda settings: settings.update(gone))
    with pytest.raises(ModelError, match=f"not a folder.*--lora {shlex.quote(str(lora))}"):
        bitlathe.plan(lora)
    for options, words in (
        ({"model": saved(num_hidden_layers=1), "lora": lora}, "has no parameter"),
        ({"model": saved(intermediate_size=64), "lora": lora}, "does not fit"),
        ({"model": llama, "lora": llama}, "has no adapter_config"),
        ({"model": llama, "lora": lora, "disable": "lora"}, "no plugin in this run merges"),
        ({"model": llama, "lora": lora, "output": lora}, "source"),
        ({"model": tuned}, "has a PEFT adapter"),
    ):
        with pytest.raises(BitlatheError, match=words):
            run(**options)
