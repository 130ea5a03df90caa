"""Each of verify's comparisons with a runtime can fail, and fails alone.

The runtime here is the checkpoint itself with one fault. Each packer's tests run the real ones.
"""

import json
from contextlib import nullcontext

import pytest
import tiny
import torch
import transformers
from test_cli import cli

import bitlathe
from bitlathe._plugins.selection import Plugins
from bitlathe.contracts import Answer, RunningModel
from bitlathe.errors import MissingRuntimeError, ModelError

TEMPLATE = (
    "{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}</s>{% endfor %}"
    "{% if enable_thinking is false %}<no thinking>{% endif %}"
)


class Sound(RunningModel):
    def __init__(self, folder):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.model = bitlathe.load(folder, device="cpu")

    def tokenize(self, text):
        return self.tokenizer(text).input_ids

    def decode(self, tokens):
        return self.tokenizer.decode(tokens)

    def prompt(self, chat):
        options = {"tools": chat.tools or None, "enable_thinking": chat.thinking}
        return self.tokenizer.apply_chat_template(chat.messages, **options)["input_ids"]

    def predict(self, text):
        logits = self.model(torch.tensor([self.tokenize(text)])).logits[0, -1]
        top = logits.log_softmax(-1).topk(20)
        return dict(zip(top.indices.tolist(), top.values.tolist(), strict=True))

    def stops_at(self, token):
        return token == tiny.EOS

    def answer(self, chat, max_tokens):
        calls = [{"name": "get_weather", "arguments": {"city": "Paris"}}] if chat.tools else []
        return Answer("" if calls else "Paris.", True, calls)


def answering(to_a_question=None, with_tools=None):
    def answer(self, chat, max_tokens):
        return (with_tools if chat.tools else to_a_question) or Sound.answer(self, chat, max_tokens)

    return {"answer": answer}


def without(part):
    def prompt(self, chat):
        return Sound.prompt(self, type(chat)(**vars(chat) | part))

    return {"prompt": prompt}


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    source, folder = (tmp_path_factory.mktemp(name) for name in ("source", "out"))
    tiny.build().save_pretrained(source)
    tiny.tokenizer(TEMPLATE).save_pretrained(source)
    return bitlathe.quantize(source, folder, algo="rtn", quiet=True, report_samples=0).output


@pytest.fixture
def runtime(monkeypatch):
    """runtime(start) has that function stand in for the packer's hook."""

    def use(start):
        def call(self, name, arguments):
            if name == "bitlathe_start_runtime":
                return nullcontext(start(arguments["folder"]))
            return real(self, name, arguments)

        real = Plugins._call
        monkeypatch.setattr(Plugins, "_call", call)

    return use


def test_a_sound_runtime_gets_a_line_for_each_check(output, runtime):
    runtime(Sound)
    done = cli("verify", output, "--runtime", "Transformers")
    lines = [line for line in done.stdout.splitlines() if line.startswith("Right")]
    assert done.exit_code == 0 and len(lines) == 17
    assert "Prompt, a tool's result: the same" in done.stdout


@pytest.mark.parametrize(
    ("fault", "differing"),
    [
        ({"tokenize": lambda self, text: Sound.tokenize(self, text.expandtabs())}, ["Tokens"]),
        ({"decode": lambda self, ids: Sound.decode(self, ids).replace("  ", "▁▁")}, ["Text"]),
        (without({"thinking": None}), ["Prompt, thinking off"]),
        (
            without({"tools": ()}),
            ["Prompt, tools", "Prompt, tools with a system prompt", "Prompt, a tool's result"],
        ),
        ({"predict": lambda self, text: Sound.predict(self, f"{text} ")}, ["Logits"]),
        ({"stops_at": lambda self, token: False}, ["Stop"]),
        (answering(Answer("", True)), ["Answer"]),
        (answering(Answer("Paris.</s><user>And", False)), ["Answer"]),
        (answering(with_tools=Answer('{"name": "get_weather"}', True, [])), ["Tool call"]),
    ],
)
def test_a_fault_shows_in_its_own_check(fault, differing, output, runtime):
    runtime(type("Faulty", (Sound,), fault))
    done = cli("verify", output, "--runtime", "transformers", "--json")
    checks = json.loads(done.stdout)["checks"]
    assert done.exit_code == 1
    assert [check["name"] for check in checks if not check["passed"]] == differing


def test_what_a_runtime_cannot_tell_is_not_checked(output, runtime):
    runtime(lambda folder: RunningModel())
    verification = bitlathe.verify(output, runtime="transformers")
    assert not verification.problems
    assert {check.passed for check in verification.checks[1:]} == {None}


@pytest.mark.parametrize(
    ("error", "shown"),
    [
        (ModelError("it aborts"), "DIFFERS      Load: it aborts"),
        (MissingRuntimeError("pip it"), "Error: pip it"),
    ],
)
def test_a_runtime_that_does_not_start(error, shown, output, runtime):
    def start(folder):
        raise error

    runtime(start)
    done = cli("verify", output, "--runtime", "transformers")
    assert done.exit_code == 1 and shown in done.output


def test_another_formats_runtime_is_refused(output):
    assert "which has: transformers" in cli("verify", output, "--runtime", "ollama").stderr
