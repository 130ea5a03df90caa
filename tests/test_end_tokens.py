"""What training leaves in a tokenizer must not keep the result from answering, or from stopping."""

import json

import pytest
import tiny
import transformers
from outputs import Recorder, files

import bitlathe
from bitlathe.errors import RecipeError

CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"


def stops_at(output, token):
    """Whether transformers ends an answer of the model in which it is made to write `token`."""
    settings = transformers.GenerationConfig.from_pretrained(output)
    settings.update(max_new_tokens=3, sequence_bias=[[[token], 1e4]])
    return tiny.build().generate(tiny.token_rows(1, 4), generation_config=settings).shape[1] == 5


@pytest.mark.parametrize("format", ["auto_round", "mlx"])
def test_a_prompt_stays_open(format, own_llama, run):
    trained = transformers.AutoTokenizer.from_pretrained(own_llama)
    trained.add_bos_token = trained.add_eos_token = True
    trained.save_pretrained(own_llama)
    assert transformers.AutoTokenizer.from_pretrained(own_llama)("a").input_ids[-1] == tiny.EOS
    result = run(own_llama, format=format, report_samples=1)
    found = transformers.AutoTokenizer.from_pretrained(result.output)
    assert found("a").input_ids == tiny.tokenizer()("a").input_ids
    assert not result.quality.differences


@pytest.mark.parametrize("has_settings", [True, False])
@pytest.mark.parametrize("is_eos", [True, False], ids=["as eos_token", "only in the template"])
def test_a_new_end_token_stops_the_answer(has_settings, is_eos, own_llama, run):
    tokenizer = tiny.tokenizer(CHATML)
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"])
    if is_eos:
        tokenizer.eos_token = "<|im_end|>"
    tokenizer.save_pretrained(own_llama)
    start, end = tokenizer.convert_tokens_to_ids(["<|im_start|>", "<|im_end|>"])
    assert not stops_at(own_llama, end)
    if not has_settings:
        (own_llama / "generation_config.json").unlink()
    output = run(own_llama).output
    assert stops_at(output, end) and stops_at(output, tiny.EOS) and not stops_at(output, start)
    assert "generation_config.json" in json.loads(files(output)["bitlathe.json"])["files"]


def test_a_tag_before_the_end_token_stays_in_the_answer(own_llama, run):
    tokenizer = tiny.tokenizer("{% for m in messages %}{{ m.content }}</answer></s>{% endfor %}")
    tokenizer.add_tokens(["</answer>"])
    tokenizer.save_pretrained(own_llama)
    name = "generation_config.json"
    assert files(run(own_llama).output)[name] == files(own_llama)[name]


def test_a_turn_that_ends_in_plain_text_is_named(own_llama, run):
    tiny.tokenizer("{% for m in messages %}{{ m.content }}[END]\n{% endfor %}").save_pretrained(
        own_llama
    )
    result = run(own_llama, format="gguf", listeners=[heard := Recorder()])
    assert "closes an answer with '[END]'" in " ".join(heard.notices)
    assert "it goes on after '[END]'" in " ".join(result.plan.runtimes[0].remarks)


@pytest.mark.parametrize("format", ["auto_round", "mlx"])
def test_tokens_that_were_added_without_embeddings_stop_the_plan(format, own_llama, run):
    tokenizer = tiny.tokenizer(CHATML)
    tokenizer.add_tokens([f"<unused{n}>" for n in range(40)] + ["<|im_start|>", "<|im_end|>"])
    tokenizer.save_pretrained(own_llama)
    with pytest.raises(RecipeError, match=r"im_end.* number 299.*resize_token_embeddings"):
        run(own_llama, format=format)


@pytest.mark.parametrize("is_written", [True, False])
def test_a_token_that_llama_cpp_takes_for_an_end_by_its_text(is_written, own_llama):
    calls = "{% for call in m.tool_calls or [] %}<|call|>{{ call.function | tojson }}{% endfor %}"
    tokenizer = tiny.tokenizer(CHATML.replace("<|im_end|>", calls * is_written + "</s>"))
    tokenizer.add_tokens(["<|call|>"])
    tokenizer.save_pretrained(own_llama)
    plan = bitlathe.plan(own_llama, algo="rtn", scheme="Q8_0")
    assert bool(plan.problems) == is_written
    for runtime in plan.runtimes:
        assert "stops at <|call|>" in (runtime.refusal if is_written else " ".join(runtime.remarks))
