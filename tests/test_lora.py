"""A LoRA is merged as it is read, to the model that PEFT runs."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
import tiny
import torch
import transformers
import yaml
from huggingface_hub.errors import RevisionNotFoundError
from loras import IDS, TIED, assert_runs_as, fine_tune, load, peft, source_files, step, train
from outputs import edit_json, files, tensors
from safetensors.torch import save_file

import bitlathe
from bitlathe.errors import BitlatheError, ModelError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
FAILING = Path(__file__).parent / "failing"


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
        ("llama", {}, {"target_modules": ["embed_tokens", "lm_head"], "use_dora": True}),
        ("gemma3_text", {}, {"target_modules": ["embed_tokens"]}),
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
    assert_runs_as(expected, tmp_path)


def test_every_way_to_name_it_gives_the_bytes_of_pefts_merge(llama, run, tmp_path, readers):
    base = shutil.copytree(llama, tmp_path / "base")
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


def test_a_small_change_to_a_bfloat16_base_is_not_rounded_away(run, tmp_path):
    base = tiny.save(tiny.build().bfloat16(), tmp_path / "base")
    targets = ["q_proj", "down_proj", "embed_tokens", "lm_head"]
    tuned = train(load(base, dtype=torch.float32), size=3e-4, target_modules=targets)
    tuned.save_pretrained(tmp_path / "lora", save_embedding_layers=False)
    exact = tiny.save(merged := tuned.merge_and_unload(), tmp_path / "exact")
    rounded = tiny.save(merged.bfloat16(), tmp_path / "rounded")
    options = {"bits": 8, "ignore": ["model.layers.0.mlp.down_proj"]}
    result, from_exact, from_rounded = (
        run(source, **options) for source in (tmp_path / "lora", exact, rounded)
    )
    ours, codes = tensors(result.output), "model.layers.1.mlp.down_proj.qweight"
    assert ours[codes].equal(tensors(from_exact.output)[codes])
    assert not ours[codes].equal(tensors(from_rounded.output)[codes])
    for name, tensor in tensors(rounded).items():
        assert name not in ours or (ours[name].dtype == tensor.dtype and ours[name].equal(tensor))
    assert result.plan.source_bytes == from_rounded.plan.source_bytes
    assert json.loads((result.output / "config.json").read_text())["dtype"] == "bfloat16"


@pytest.fixture(scope="module")
def qwen3_5(tmp_path_factory):
    """The multimodal model's folder, and that of its text model alone."""
    text = tiny.config("qwen3_5_text").to_dict()
    tower = {**tiny.QWEN_TOWER, "depth": 1}
    config = transformers.Qwen3_5Config(text_config=text, vision_config=tower, **tiny.QWEN_TOKENS)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    whole = tiny.save(model, tmp_path_factory.mktemp("whole"))
    decoder = transformers.AutoModelForCausalLM.from_pretrained(whole)
    return whole, tiny.save(decoder, tmp_path_factory.mktemp("text"), save_original_format=False)


ACROSS_CLASSES = {
    "target_modules": ["q_proj", "in_proj_qkv", "down_proj"],
    "alpha_pattern": {"^model.layers.0.mlp.down_proj": 30},
    "modules_to_save": ["lm_head"],
    "trainable_token_indices": [int(IDS[0, 0])],
}


def test_a_lora_of_the_text_model_is_merged_into_its_multimodal_wrapper(qwen3_5, tmp_path):
    decoder = transformers.AutoModelForCausalLM.from_pretrained(qwen3_5[0])
    (tuned := train(decoder, **ACROSS_CLASSES)).save_pretrained(tmp_path)
    assert not any("language_model" in name for name in tensors(tmp_path))
    assert_runs_as(tuned, tmp_path)


def test_a_lora_of_the_wrapper_is_merged_into_its_text_model(qwen3_5, tmp_path):
    whole, text = qwen3_5
    assert_runs_as(fine_tune(whole, tmp_path, **ACROSS_CLASSES), text, lora=tmp_path)


@pytest.mark.parametrize("family", ["llava", "gemma3", "idefics3", "qwen3_vl_moe", "qwen3_moe"])
def test_a_lora_of_a_bare_decoder_finds_its_place_in_any_wrapper(family, saved, tmp_path):
    model = load(saved(family))
    settings = {"target_modules": ["q_proj"], "modules_to_save": ["input_layernorm"]}
    if family == "qwen3_moe":
        settings["target_parameters"] = ["experts.gate_up_proj", "experts.down_proj"]
    train(model.get_decoder(), **settings).save_pretrained(tmp_path)
    assert_runs_as(model, saved(family), lora=tmp_path)


@pytest.mark.parametrize(
    ("plain", "wrapped"),
    [
        ("base_model.model.", "_orig_mod.base_model.model."),
        ("base_model.model.", "base_model.model._orig_mod."),
        ("base_model.model.", "module.base_model.model."),
        (".mlp.", "._fsdp_wrapped_module._checkpoint_wrapped_module.mlp."),
    ],
)
def test_the_names_of_training_wrappers_are_passed_over(plain, wrapped, llama, tmp_path):
    tuned = fine_tune(llama, tmp_path, modules_to_save=["up_proj"])
    renamed = {name.replace(plain, wrapped): t.clone() for name, t in tensors(tmp_path).items()}
    save_file(renamed, tmp_path / "adapter_model.safetensors")
    assert_runs_as(tuned, tmp_path)


def test_a_trainers_checkpoint_is_merged(llama, run, tmp_path):
    tuned = train(load(llama))
    arguments = transformers.TrainingArguments(
        tmp_path / "training", max_steps=2, save_steps=1, learning_rate=0.01, use_cpu=True
    )
    rows = [{"input_ids": row, "labels": row} for row in IDS.tolist()]
    tokenizer = tiny.tokenizer("{{ messages[0].content }}")
    with torch.enable_grad():
        collate = transformers.default_data_collator
        transformers.Trainer(tuned, arguments, collate, rows, processing_class=tokenizer).train()
    last = tmp_path / "training/checkpoint-2"
    assert_runs_as(tuned.eval(), last)
    written = files(run(last).output)
    assert written["chat_template.jinja"] == b"{{ messages[0].content }}"
    assert not any(name.endswith((".pt", ".pth", ".bin", "_state.json")) for name in written)
    with pytest.raises(ModelError, match=r"checkpoint-1, checkpoint-2.*pass one"):
        bitlathe.plan(last.parent)


def test_a_named_adapter_takes_the_tokenizer_that_was_saved_above_it(llama, tmp_path):
    tuned = train(load(llama), name="sql", modules_to_save=["lm_head"])
    tuned.save_pretrained(tmp_path, save_embedding_layers=True)
    tiny.tokenizer("OWN").save_pretrained(tmp_path)
    for source, lora in ((tmp_path, None), (tmp_path / "sql", None), (llama, tmp_path)):
        assert_runs_as(tuned, source, lora)
        assert (source_files(source, lora).folder / "chat_template.jinja").read_text() == "OWN"

    other = peft.LoraConfig(target_modules=["v_proj"], modules_to_save=["embed_tokens", "lm_head"])
    tuned.add_adapter("chat", other)
    tuned.set_adapter("chat")
    step(tuned).save_pretrained(tmp_path, save_embedding_layers=True)
    for name in ("chat", "sql"):
        tuned.set_adapter(name)
        assert_runs_as(tuned, tmp_path / name)


def test_a_qlora_is_merged_into_the_weights_that_it_was_trained_on(
    llama, run, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    nf4 = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    tiny.save(load(llama, quantization_config=nf4, device_map="cpu"), "my-base-bnb-4bit")
    saved_as = json.loads((FAILING / "qlora.adapter_config.json").read_text())
    settings = {key: saved_as[key] for key in ("r", "lora_alpha", "target_modules")}
    tuned = train(load("my-base-bnb-4bit", device_map="cpu"), **settings)
    tuned.save_pretrained("lora")
    shutil.copy(FAILING / "qlora.adapter_config.json", "lora/adapter_config.json")
    # In training mode, bitsandbytes keeps its weights as they are stored on every CPU.
    expected = tuned.train()(input_ids=IDS).logits
    assert_runs_as(expected, "lora")

    result = run("lora", bits=8)
    logits = bitlathe.load(result.output, device="cpu")(IDS).logits
    assert logits.dist(expected) < 0.03 * expected.norm()
    assert any("float original" in note and "--lora" in note for note in result.plan.notes)
    assert_runs_as(peft.PeftModel.from_pretrained(load(llama), "lora"), llama, lora="lora")


@pytest.mark.parametrize("revision", ["unsloth", "gone", "0123abcd"])
def test_a_branch_that_the_base_lacks_gives_way_to_its_main_one(
    revision, llama, tmp_path, monkeypatch
):
    def download(repo, revision, allow_patterns):
        if revision not in (None, llama.name):
            raise RevisionNotFoundError.__new__(RevisionNotFoundError)
        return llama

    tuned = fine_tune(llama, tmp_path)
    named = {"base_model_name_or_path": "acme/tiny", "revision": revision}
    edit_json(tmp_path / "adapter_config.json", lambda settings: settings.update(named))
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    monkeypatch.setattr("bitlathe._model.hub.list_files", lambda repo, commit: list(files(llama)))
    if revision == "0123abcd":  # a commit stands for weights that the main branch may not have
        with pytest.raises(ModelError, match=r"no such revision.*--lora"):
            source_files(tmp_path)
    else:
        assert_runs_as(tuned, tmp_path)
        assert any("'gone'" in note for note in source_files(tmp_path).notes) == (
            revision == "gone"
        )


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


def test_a_folder_that_may_hold_the_merged_model_too_is_not_merged_twice(llama, tmp_path):
    tuned, folder = train(load(llama)), tmp_path / "both"
    tuned.save_pretrained(folder)
    merged = tuned.merge_and_unload()
    merged.save_pretrained(folder)
    with pytest.raises(ModelError, match=f"nothing says whether.* pass {llama} --lora {folder}"):
        bitlathe.plan(folder, algo="rtn")
    assert_runs_as(merged, llama, lora=folder)

    load(llama).save_pretrained(folder)
    assert_runs_as(merged, folder, lora=folder)


def test_the_config_that_a_trainer_saved_with_it_holds(llama, tmp_path):
    rope = {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}
    tuned = train(load(llama, rope_parameters=rope))
    tuned.save_pretrained(tmp_path)
    tuned.config.save_pretrained(tmp_path)
    assert_runs_as(tuned, tmp_path)


def test_an_adapter_for_embeddings_gives_an_embedding_model(saved, run, tmp_path, readers):
    base = saved("qwen3", **TIED)
    tuned = train(transformers.AutoModel.from_pretrained(base), task_type="FEATURE_EXTRACTION")
    tuned.save_pretrained(tmp_path / "lora")
    result, expected = run(tmp_path / "lora"), tuned(input_ids=IDS).last_hidden_state
    assert result.plan.layout.task.auto_class == "AutoModel"
    assert (
        bitlathe.load(result.output, device="cpu")(IDS)[0].dist(expected) < 0.03 * expected.norm()
    )
    assert readers.fault(result) is None

    fine_tune(base, tmp_path / "whole", task_type="FEATURE_EXTRACTION")
    assert bitlathe.plan(tmp_path / "whole", algo="rtn").layout.task is None


def test_a_classifiers_adapter_may_have_other_labels(tmp_path):
    kind = transformers.AutoModelForSequenceClassification
    base = tiny.save(kind.from_config(tiny.config("qwen3", num_labels=2)), tmp_path / "base")
    model = kind.from_pretrained(base, num_labels=5, ignore_mismatched_sizes=True)
    (tuned := train(model, task_type="SEQ_CLS")).save_pretrained(tmp_path / "lora")
    assert_runs_as(tuned, tmp_path / "lora")


def test_a_wrappers_whole_state_is_not_blamed_on_the_download(own_llama):
    state = train(load(own_llama)).state_dict()
    save_file({name: own.clone() for name, own in state.items()}, own_llama / "model.safetensors")
    with pytest.raises(ModelError, match=r"names such as base_model\.model.*save_pretrained"):
        bitlathe.plan(own_llama, algo="rtn")


def test_a_model_object_that_is_held_quantized_is_refused(llama):
    settings = transformers.BitsAndBytesConfig(load_in_4bit=True)
    with pytest.raises(ModelError, match="held quantized: pass its folder"):
        bitlathe.plan(load(llama, quantization_config=settings, device_map="cpu"), algo="rtn")
