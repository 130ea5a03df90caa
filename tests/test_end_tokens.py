"""What training leaves in a tokenizer must not keep the result from answering, or from stopping."""

import json

import pytest
import tiny
import transformers
from outputs import files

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
