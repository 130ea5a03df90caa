"""transformers runs a checkpoint rightly or raises, and `verify --runtime` tells which."""

import json
from dataclasses import replace

import pytest
import tiny
import transformers
from outputs import edit_json
from readers import STOP_KEY, transformers_verdict

import bitlathe
from bitlathe.errors import MissingRuntimeError, ModelError
from bitlathe_serving import running

DATA = {"dataset": tiny.token_rows(2), "nsamples": 2, "seqlen": 48}


def failures(folder):
    checks = bitlathe.verify(folder, runtime="transformers").checks
    return {check.name: check.detail for check in checks if check.passed is False}


def test_verify_passes_a_sound_checkpoint(llama, run):
    checks = bitlathe.verify(run(llama).output, runtime="transformers").checks
    passed = {check.name for check in checks if check.passed}
    assert {"Load", "Tokens", "Text", "Prompt, one turn", "Logits", "Stop", "Answer"} <= passed
    assert all(check.passed is not False for check in checks)


def test_verify_finds_wrong_logits_and_a_missed_stop(saved, run):
    output = run(saved("qwen3_moe"), scheme="NVFP4A16").output
    edit_json(output / "config.json", lambda config: config.pop(STOP_KEY))
    edit_json(output / "generation_config.json", lambda config: config.update(eos_token_id=3))
    assert failures(output).keys() == {"Logits", "Stop"}


@pytest.mark.long
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("mixtral", {"format": "auto_gptq"}),
        ("llava", {"format": "compressed_tensors"}),
        ("qwen3_moe", {"scheme": "FP8", "kv_cache": "fp8", **DATA}),
        ("llama", {"scheme": "NVFP4", **DATA}),
    ],
    ids=["through auto-round", "multimodal", "static FP8", "NVFP4"],
)
def test_verify_follows_each_kind_of_usage_line(family, options, saved, run):
    assert failures(run(saved(family), **options).output) == {}


@pytest.mark.long
def test_verify_takes_random_weights_for_a_failed_load(saved, run):
    output = run(saved("granitemoe"), scheme="FP8_DYNAMIC").output
    assert "would load this checkpoint wrongly" in failures(output)["Load"]
    edit_json(output / "config.json", lambda config: config.pop(STOP_KEY))
    assert "experts.down_proj and 3 more random" in failures(output)["Load"]


def test_only_the_ignored_tensors_of_a_layer_fail_a_load(llama):
    plan, layer = bitlathe.plan(llama), "model.layers.0.mlp.up_proj"
    harmless = ["mtp.fc.weight", f"{layer}.g_idx"]
    running._require_whole({"missing_keys": [], "unexpected_keys": harmless}, plan)
    with pytest.raises(ModelError, match=r"ignores \S+up_proj\.qzeros"):
        running._require_whole({"missing_keys": [], "unexpected_keys": [f"{layer}.qzeros"]}, plan)


def test_a_process_that_dies_is_a_failed_load(llama, run, tmp_path, monkeypatch):
    (script := tmp_path / "dies.py").write_text("raise SystemExit('out of memory')")
    monkeypatch.setattr(running, "_WORKER", script)
    assert failures(run(llama).output) == {
        "Load": "its process ended with the status 1: out of memory"
    }


def test_what_is_missing_is_named(llama, run):
    result = run(llama, format="auto_awq")
    with pytest.raises(MissingRuntimeError, match=r"pip install gptqmodel$"):
        bitlathe.verify(result.output, runtime="transformers")
    with pytest.raises(MissingRuntimeError, match="cannot start vLLM"):
        bitlathe.verify(result.output, runtime="vllm")


def test_a_usage_line_is_never_run_as_code(llama, tmp_path):
    plan = bitlathe.plan(llama)
    usage = plan.runtimes[0].usage.replace("'auto'", f"open({str(tmp_path / 'x')!r}, 'w')")
    with pytest.raises(ValueError, match="malformed"):
        running.start(replace(plan.runtimes[0], usage=usage), llama, plan, False)
    assert not (tmp_path / "x").exists()


@pytest.mark.parametrize(
    ("family", "scheme", "reason"),
    [("granitemoe", "FP8_DYNAMIC", "stored fused"), ("mixtral", "NVFP4A16", "global scale")],
)
def test_a_load_that_would_be_wrong_raises(family, scheme, reason, saved, run):
    output = run(saved(family), scheme=scheme).output
    with pytest.raises(ValueError, match=f"would load this checkpoint wrongly.*{reason}"):
        transformers.AutoModelForCausalLM.from_pretrained(output)
    assert bitlathe.load(output, device="cpu")(tiny.token_rows(1)).logits.isfinite().all()


def test_converting_to_a_format_that_loads_lifts_the_stop(saved, run, tmp_path):
    stopped = run(saved("granitemoe"), format="auto_awq").output
    lifted = bitlathe.convert(stopped, tmp_path / "other", format="auto_round", quiet=True).output
    configs = [json.loads((folder / "config.json").read_text()) for folder in (stopped, lifted)]
    assert [STOP_KEY in config for config in configs] == [True, False]


def test_gptq_experts_raise_without_auto_rounds_config(saved, run):
    result = run(saved("mixtral"), format="auto_gptq")
    assert "AutoRoundConfig()" in transformers_verdict(result).usage
    with pytest.raises(ValueError, match=r"needs from_pretrained.*AutoRoundConfig"):
        transformers.AutoModelForCausalLM.from_pretrained(result.output)


def test_an_encoders_usage_lines_undo_auto_rounds_float16(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    model = transformers.BertModel(transformers.BertConfig(num_hidden_layers=1, **sizes))
    plan = bitlathe.plan(tiny.save(model, tmp_path), format="auto_round")
    runtimes = {runtime.name: runtime for runtime in plan.runtimes}
    assert (
        "SentenceTransformer({folder}).to(torch.float32)" in runtimes["sentence-transformers"].usage
    )
    assert ").to(torch.float32)" in runtimes["transformers"].usage
