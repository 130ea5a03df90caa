"""The Modelfile, as real Ollama runs it."""

import json
import shutil
import tempfile
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from jinja2 import TemplateError
from readers import ROOT, gguf_file
from tokenizers import processors
from transformers.utils import get_json_schema

import bitlathe
from bitlathe.contracts import Chat
from bitlathe.errors import MissingRuntimeError, ModelError
from bitlathe_gguf._ollama import running

GGUF = {"algo": "rtn", "scheme": "Q8_0", "device": "cpu", "quiet": True, "report_samples": 0}
JSON_CALL = '{"name": "tide", "arguments": {"port": "Oslo"}}'
XML_CALL = "<function=tide>\n<parameter=port>\nOslo\n</parameter>\n</function>"


@dataclass(frozen=True)
class Style:
    special: str
    """Its special tokens."""
    reply: tuple[str, ...]
    """The tokens that the model writes to any prompt, over and over."""
    family: str = "llama"
    takes_tools: bool = True
    adds_bos: bool = False
    """Whether its tokenizer does, whatever its template prints."""


IM = "<|im_start|> <|im_end|>"
STYLES = {
    "chatml": Style(IM, ("<use>", f"{JSON_CALL}</use>", "<|im_end|>")),
    "llama3": Style(
        "<|start_header_id|> <|end_header_id|> <|eot_id|>",
        (JSON_CALL.replace("arguments", "parameters"), "<|eot_id|>"),
        adds_bos=True,
    ),
    "gemma": Style(
        "<start_of_turn> <end_of_turn>", ("Aye.", "<end_of_turn>"), takes_tools=False, adds_bos=True
    ),
    "mistral": Style("[INST] [/INST] [TOOL_CALLS]", ("[TOOL_CALLS]", f" [{JSON_CALL}]", "</s>")),
    "phi": Style(
        "<|user|> <|assistant|> <|end|>",
        ("Aye.", "<|end|>"),
        "phi3",
        takes_tools=False,
        adds_bos=True,
    ),
    "qwen3": Style(
        IM,
        ("<think>\nAsk.\n</think>\n\n", f"<tool_call>\n{JSON_CALL}\n</tool_call>", "<|im_end|>"),
        "qwen3",
    ),
    "granite": Style(
        "<|start_of_role|> <|end_of_role|> <|end_of_text|>",
        (f"<tool_call>\n{JSON_CALL}\n</tool_call>", "<|end_of_text|>"),
        "granite",
    ),
    "xml-calls": Style(IM, (f"<tool_call>\n{XML_CALL}\n</tool_call>", "<|im_end|>")),
    # No token ends the turns of these two.
    "awkward": Style("", ('CALL tide {"port": "Oslo"}\n\n### Us', 'er: """ Thanks')),
    "own-turns": Style("", ("Aye.[[ov", "er]] And more"), takes_tools=False),
}


def chat_template(name):
    if name == "own-turns":
        return (ROOT / "tests/failing/own-turns.chat_template.jinja").read_text()
    files = {"default": f"{name}.jinja", "tool_use": f"{name}.tool_use.jinja"}
    paths = {key: ROOT / "tests/templates" / file for key, file in files.items()}
    named = {key: path.read_text(encoding="utf-8") for key, path in paths.items() if path.exists()}
    return named if len(named) > 1 else named["default"]


def save_reciter(folder, style, template):
    """In this model each token of the reply leads to the next, and any other to the first."""
    tokenizer = tiny.tokenizer(template)
    if not style.adds_bos:
        tokenizer.backend_tokenizer.post_processor = processors.ByteLevel()
    tokenizer.add_tokens(style.special.split(), special_tokens=True)
    tokenizer.add_tokens([text for text in style.reply if text not in tokenizer.get_vocab()])
    reply = tokenizer.convert_tokens_to_ids(list(style.reply))
    model = tiny.build(style.family, max_position_embeddings=4096)
    embeddings, head = model.get_input_embeddings().weight, model.lm_head.weight
    positions = torch.zeros(len(embeddings), dtype=torch.long)
    positions[reply[:-1]] = torch.arange(1, len(reply))
    embeddings[torch.arange(len(embeddings)), positions] = 20.0
    head[reply, torch.arange(len(reply))] = 4.0
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    @cache
    def result(name):
        folder = tmp_path_factory.mktemp(name)
        source = save_reciter(folder / "source", STYLES[name], chat_template(name))
        return bitlathe.quantize(source, folder / "out", **GGUF)

    return result


@pytest.fixture(scope="module")
def ollama():
    if not shutil.which("ollama"):
        pytest.skip("Ollama is not on PATH")
    with running.serve() as ollama:
        yield ollama


@pytest.fixture
def verify(ollama, monkeypatch):
    """The checks of `verify --runtime ollama` by name, made in the server that the tests share."""
    monkeypatch.setattr(running, "serve", lambda: nullcontext(ollama))
    return lambda folder: {c.name: c for c in bitlathe.verify(folder, runtime="ollama").checks}


@pytest.fixture
def with_template(own_llama):
    def source(template):
        tiny.tokenizer(template).save_pretrained(own_llama)
        return own_llama

    return source


def failed(checks):
    return {name: check.detail for name, check in checks.items() if check.passed is False}


def verdict(plan):
    return next(runtime for runtime in plan.runtimes if runtime.name == "Ollama")


def tide(port: str, days: int, unit: str = "m"):
    """Tell the "high" & <low> water: it's in 6-hour steps, à l'heure.

    Args:
        port: The harbour's name, such as {Ålesund} or C:\\docks.
        days: How many.
        unit: Of height. (choices: ["m", "ft"])
    """


def moor(berths: list[int], paid: bool = False):
    """Book berths.

    Args:
        berths: Their numbers.
        paid: Whether the fee is settled.
    """


def sound_horn():
    """Sound the horn."""


def says(role, content, **more):
    return {"role": role, "content": content, **more}


def round_of(*calls, content="", **more):
    """The assistant's calls, and their results."""
    made = [
        {"id": f"call0000{n}", "type": "function", "function": {"name": name, "arguments": values}}
        for n, (name, values) in enumerate(calls)
    ]
    results = [
        says("tool", f'{{"ok": "<{n}>"}}\n', name=call["function"]["name"], tool_call_id=call["id"])
        for n, call in enumerate(made)
    ]
    return [says("assistant", content, tool_calls=made, **more), *results]


TOOLS = [get_json_schema(function) for function in (tide, moor, sound_horn)]
TIDE = ("tide", {"port": 'Å "x" <y> & \\z\n, [1]: {}', "days": 2, "unit": "ft"})
MOOR = ("moor", {"berths": [1, 2.5, {"a": None, "b": []}], "paid": True})
HORN = ("sound_horn", {})
ASK = says("user", "When is high water?")
SYSTEM = says("system", " Be {{ .brief }}.\n")
TALK = [
    says("user", '\n Ahoy, "pilot" 🙂\t'),
    says("assistant", "\n\n Ahoy. \n"),
    says("user", "Fog?"),
    says("assistant", "None.", reasoning_content="\nI see the buoy.\n"),
]
CHATS = {
    "one turn": Chat([ASK]),
    "many turns": Chat([*TALK, *TALK, ASK]),
    "an empty question": Chat([*TALK, says("user", "")]),
    "an empty answer": Chat([ASK, says("assistant", ""), says("user", "Hello?")]),
    "a later system message": Chat([*TALK, says("system", "A storm is near."), ASK]),
    "an answer first": Chat([*TALK[1:], ASK]),
    "an answer to continue": Chat([*TALK, ASK, says("assistant", "At about")]),
    "reasoning in the text": Chat([ASK, says("assistant", "<think>\nHm\n</think>\n\nSix."), ASK]),
    "thinking off": Chat([*TALK, ASK], thinking=False),
}
TOOL_CHATS = {
    "tools": Chat([ASK], TOOLS),
    "tools after some turns": Chat([*TALK, ASK], TOOLS[:1]),
    "a call": Chat([ASK, *round_of(TIDE)], TOOLS),
    "a call with text": Chat([ASK, *round_of(MOOR, content="One moment.")], TOOLS),
    "several calls": Chat([ASK, *round_of(TIDE, HORN, MOOR)], TOOLS),
    "several calls with text": Chat([ASK, *round_of(HORN, TIDE, content="Both.")], TOOLS),
    "reasoned calls": Chat(
        [ASK, *round_of(TIDE, reasoning_content="Ask."), *round_of(HORN)], TOOLS
    ),
    "earlier calls": Chat([ASK, *round_of(TIDE, reasoning_content="Ask."), *TALK[1:], ASK], TOOLS),
    "tools without thinking": Chat([ASK], TOOLS, thinking=False),
}


def their_prompt(tokenizer, chat):
    """None if the template refuses the chat."""
    is_continued = chat.messages[-1]["role"] == "assistant"
    thinking = {} if chat.thinking is None else {"enable_thinking": chat.thinking}
    try:
        return tokenizer.apply_chat_template(
            chat.messages,
            tools=list(chat.tools) or None,
            tokenize=False,
            add_generation_prompt=not is_continued,
            continue_final_message=is_continued,
            **thinking,
        )
    except TemplateError:
        return None


def assert_same_prompts(model, folder, takes_tools):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    one_turn = their_prompt(tokenizer, CHATS["one turn"])
    ids = tokenizer(one_turn, add_special_tokens=False).input_ids
    assert model.prompt(CHATS["one turn"]) == ids
    added_bos = one_turn.removesuffix(model.render(CHATS["one turn"]))
    for name, chat in (CHATS | TOOL_CHATS if takes_tools else CHATS).items():
        for system in ([], [SYSTEM], [says("system", "")]):
            variant = replace(chat, messages=[*system, *chat.messages])
            if expected := their_prompt(tokenizer, variant):
                assert added_bos + model.render(variant) == expected, (name, system)


@pytest.mark.parametrize("name", STYLES)
def test_ollama_builds_the_prompts_parses_the_calls_and_stops(name, quantized, ollama):
    result, style = quantized(name), STYLES[name]
    assert not any("is not transformers'" in remark for remark in verdict(result.plan).remarks)
    model = ollama.create(result.output)
    assert_same_prompts(model, result.output, style.takes_tools)
    answer = model.answer(Chat([ASK], TOOLS if style.takes_tools else ()), max_tokens=8)
    calls = [(call["name"], call["arguments"]) for call in answer.tool_calls]
    expected = ("", [("tide", {"port": "Oslo"})]) if style.takes_tools else ("Aye.", [])
    assert (answer.text.strip(), calls) == expected
    assert answer.stopped


def test_reasoning_comes_back_apart_from_the_answer(quantized, ollama):
    model = ollama.create(quantized("qwen3").output)
    message = model.ask("/api/chat", messages=[ASK], think=True)["message"]
    assert message["thinking"].strip() == "Ask."
    assert message["content"] == STYLES["qwen3"].reply[1]


def test_reasoning_that_the_prompt_opens_and_calls_in_xml(run, ollama, tmp_path):
    template = chat_template("xml-calls") + '{{- "<think>\\n" if add_generation_prompt }}'
    style = Style(IM, ("Ask.\n</think>\n\n", *STYLES["xml-calls"].reply))
    model = ollama.create(run(save_reciter(tmp_path / "in", style, template), scheme="Q8_0").output)
    message = model.ask("/api/chat", messages=[ASK], tools=TOOLS[:1])["message"]
    assert (message["thinking"].strip(), message["content"]) == ("Ask.", "")
    assert message["tool_calls"][0]["function"]["arguments"] == {"port": "Oslo"}


def test_a_model_has_only_the_capabilities_of_its_template(quantized, ollama):
    model = ollama.create(quantized("phi").output)
    for chat, lacking in [(TOOL_CHATS["tools"], "tools"), (Chat([ASK], (), True), "thinking")]:
        with pytest.raises(ModelError, match=f"does not support {lacking}"):
            model.render(chat)


@pytest.mark.parametrize("name", ["granite", "qwen3", "own-turns"])
def test_verify_makes_every_check(name, quantized, verify):
    checks = verify(quantized(name).output)
    assert not failed(checks)
    assert {name for name, check in checks.items() if not check.passed} <= {"Tool call"}
    assert {"Tokens", "Text", "Prompt, several turns", "Logits", "Stop", "Answer"} <= set(checks)


def test_verify_fails_without_the_template_and_the_stop_words(quantized, verify, tmp_path):
    folder = shutil.copytree(quantized("granite").output, tmp_path / "out")
    (folder / "Modelfile").write_text(f"FROM ./{gguf_file(folder).name}\n")
    settings = json.loads((folder / "generation_config.json").read_text())
    (folder / "generation_config.json").write_text(json.dumps(settings | {"eos_token_id": 258}))
    differences = failed(verify(folder))
    assert "Prompt, several turns" in differences
    assert "does not support tools" in differences["Tool call"]
    assert "<|start_of_role|>" in differences["Stop"]


def test_verify_fails_on_other_weights(llama, saved, run, verify):
    output = run(llama, scheme="Q8_0").output
    assert verify(output)["Logits"].passed
    other = gguf_file(run(saved(rms_norm_eps=0.1), scheme="Q8_0").output)
    (output / "Modelfile").write_text(f"FROM {other}\n")
    assert "Logits" in failed(verify(output))


def test_verify_downloads_no_model(quantized, verify, tmp_path):
    folder = shutil.copytree(quantized("phi").output, tmp_path / "out")
    (folder / "Modelfile").write_text("FROM ./moved.gguf\n")
    assert "which is no file" in failed(verify(folder))["Load"]


@pytest.mark.usefixtures("ollama")
def test_verify_leaves_nothing_behind(quantized, tmp_path, monkeypatch):
    folder = quantized("phi").output
    for variable in ("HOME", "OLLAMA_MODELS", "TMPDIR"):
        monkeypatch.setenv(variable, str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with running.start(folder) as model:
        assert model.answer(Chat([ASK]), 8).text == "Aye."
    assert not list(tmp_path.iterdir())
    with pytest.raises(ModelError, match="does not answer"):
        model.tokenize("a")


def test_a_missing_ollama_is_named_with_how_to_install_it(quantized, monkeypatch):
    folder = quantized("phi").output
    monkeypatch.setenv("PATH", "")
    with pytest.raises(MissingRuntimeError, match=r"ollama\.com/download"):
        bitlathe.verify(folder, runtime="ollama")


def test_a_base_model_gets_its_prompt_as_it_is(own_llama, run, ollama):
    (own_llama / "chat_template.jinja").unlink()
    result = run(own_llama, scheme="Q8_0")
    assert verdict(result.plan).remarks == ()
    model = ollama.create(result.output)
    assert model.prompt(Chat([ASK])) == tiny.tokenizer()(ASK["content"]).input_ids


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, {"repeat_penalty": 1}),
        ({"do_sample": False}, {"temperature": 0, "repeat_penalty": 1}),
        (
            {"do_sample": True, "top_p": 0.5},
            {"temperature": 1, "top_k": 50, "top_p": 0.5, "repeat_penalty": 1},
        ),
        (
            {"temperature": 0.25, "top_k": 7, "min_p": 0.125, "repetition_penalty": 1.5},
            {"temperature": 0.25, "top_k": 7, "min_p": 0.125, "repeat_penalty": 1.5},
        ),
    ],
)
def test_the_models_sampling_defaults_reach_ollama(settings, expected, own_llama, run):
    (own_llama / "generation_config.json").write_text(json.dumps(settings))
    output = run(own_llama, scheme="Q8_0").output
    assert json.loads((output / "params").read_text()) == {"stop": ["</s>"], **expected}


def test_the_hub_files_hold_what_ollama_reads_from_the_modelfile(with_template, run, ollama):
    source = with_template(chat_template("awkward"))
    stops = [" a b ", '"x"', "\nQ:\n", "back\\slash", "no\u00a0break"]
    settings = {"do_sample": True, "min_p": 0.125, "stop_strings": stops}
    (source / "generation_config.json").write_text(json.dumps(settings))
    result = run(source, scheme="Q8_0")
    assert "a Modelfile cannot hold the stop word 'no\\xa0break'" in verdict(result.plan).remarks
    ollama.create(result.output)
    blobs = Path(ollama.env["OLLAMA_MODELS"], "blobs")
    stored = [path.read_bytes() for path in blobs.iterdir()]
    assert (result.output / "template").read_bytes() in stored
    parameters = json.loads((result.output / "params").read_text(encoding="utf-8"))
    assert parameters["stop"] == ["</s>", '### User: """', *stops]
    parameters["stop"] = ["</s>", '### User: """', *stops[:-1]]
    assert parameters in [json.loads(blob) for blob in stored if b'"min_p"' in blob]


TURNS = "{% for m in messages %}<{{ m.role }}>{{ m.content }}CALLS</s>{% endfor %}<assistant>"
PLAIN_TURNS = TURNS.replace("CALLS", "")
PYTHON_CALLS = (
    "{% for c in m.tool_calls or [] %}{{ c.function.name }}("
    "{% for k, v in c.function.arguments.items() %}{{ k }}={{ v }},{% endfor %}){% endfor %}"
)


@pytest.mark.parametrize(
    ("template", "remark"),
    [
        (
            "{{ tools | tojson }}" + TURNS.replace("CALLS", PYTHON_CALLS),
            "before version 0.30 it cannot parse this model's tool calls",
        ),
        (
            "{% for t in tools or [] %}{{ t.function.name | upper }}{% endfor %}" + PLAIN_TURNS,
            "before version 0.30 it cannot write tools as this model's template does",
        ),
        (
            "{% if tools %}{{ tools | tojson(ensure_ascii=True) }}{% endif %}" + PLAIN_TURNS,
            "its prompt is not transformers' for tools",
        ),
        (
            "{% if tools %}{{ tools | tojson }} Begin with <|call|>.{% endif %}" + PLAIN_TURNS,
            "the template shows no tool call, so it parses only JSON after <|call|>",
        ),
        ("{{ strftime_now('%A, %d.%m.%Y') }}" + PLAIN_TURNS, "for the weekday or the time"),
        (PLAIN_TURNS + "{{ '<think>' if enable_thinking }}", "it thinks unless a request has"),
        (
            "{{ raise_exception('No.') if messages[0].role == 'system' }}" + PLAIN_TURNS,
            "the template takes no system prompt, so one goes before the first message",
        ),
    ],
)
def test_the_plan_says_what_is_not_reproduced(template, remark, with_template):
    runtime = verdict(bitlathe.plan(with_template(template), algo="rtn", scheme="Q8_0"))
    assert runtime.refusal is None
    assert any(remark in own for own in runtime.remarks), runtime.remarks


def test_the_plan_says_where_ollamas_own_engine_differs(saved):
    gemma3 = verdict(bitlathe.plan(saved("gemma3_text"), algo="rtn", scheme="Q8_0"))
    assert "every 6th layer" in gemma3.refusal


def test_a_template_that_go_cannot_follow_is_a_refusal(with_template, run, tmp_path):
    output = run(with_template(PLAIN_TURNS), tmp_path / "out", scheme="Q8_0").output
    assert (output / "template").exists()
    numbered = PLAIN_TURNS.replace("{{ m.role }}", "{{ m.role }} {{ loop.index }}")
    result = run(with_template(numbered), output, scheme="Q8_0", overwrite=True)
    assert "OLLAMA_GO_TEMPLATE=0" in verdict(result.plan).refusal
    assert "TEMPLATE" not in (output / "Modelfile").read_text()
    assert not (output / "template").exists()


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("in messages", "in messages[-9:]", "a long chat"),
        (
            "{{ m.role }}",
            "{{ m.role }}{% if '/no_think' in m.content %}!{% endif %}",
            "a message that holds '/no_think'",
        ),
    ],
)
def test_what_depends_on_a_chats_length_or_words_is_named(old, new, named, with_template):
    assert old in PLAIN_TURNS
    plan = bitlathe.plan(with_template(PLAIN_TURNS.replace(old, new)), algo="rtn", scheme="Q8_0")
    assert named in " ".join(verdict(plan).remarks)


def test_no_probe_takes_the_place_of_the_system_prompt(with_template, run):
    quoting = PLAIN_TURNS.replace("m.content", "m.content | tojson")
    result = run(with_template(quoting), scheme="Q8_0")
    assert verdict(result.plan).refusal and "Zq" not in (result.output / "Modelfile").read_text()


def test_convert_writes_the_files_and_carries_none_into_another_format(quantized, tmp_path):
    names, source = ("Modelfile", "template", "params"), quantized("phi").output
    other = bitlathe.convert(source, tmp_path / "other", format="auto_gptq", quiet=True).output
    assert not any((other / name).exists() for name in names)
    again = bitlathe.convert(other, tmp_path / "again", format="gguf", quiet=True).output
    for name in names[1:]:
        assert (again / name).read_bytes() == (source / name).read_bytes()


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "takes_tools"),
    [("ibm-granite/granite-4.0-350m", True), ("HuggingFaceTB/SmolLM2-135M-Instruct", False)],
)
def test_a_real_model(name, takes_tools, tmp_path, ollama, verify):
    output = bitlathe.quantize(name, tmp_path, **GGUF).output
    assert_same_prompts(ollama.create(output), output, takes_tools)
    checks = verify(output)
    assert all(check.passed for check in checks.values()), checks
    assert "Paris" in checks["Answer"].detail
    assert "it stops" in checks["Answer"].detail
    assert ("Tool call" in checks) == takes_tools
