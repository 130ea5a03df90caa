"""Tokenizers, templates and settings as fine-tunes save them, in llama.cpp's own server."""

import itertools
import json
import unicodedata

import gguf
import pytest
import tiny
import transformers
from gguf_sources import needs_llama_cpp, trained_tokenizer
from readers import gguf_file
from tokenizers import AddedToken, normalizers

import bitlathe
from bitlathe.contracts import Chat
from bitlathe.errors import ModelError
from bitlathe_gguf import _llama_cpp

pytestmark = needs_llama_cpp

TURNS = (
    "{% for m in messages %}<|open|>{{ m.role }}\n{{ m.content }}<|shut|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|open|>assistant\n{% endif %}"
)
MESSAGES = [
    {"role": "user", "content": "The lathe"},
    {"role": "assistant", "content": "turns"},
    {"role": "user", "content": "Again"},
]
CODE = "a:\n    b  c\n         d   e"


@pytest.fixture
def source(tmp_path):
    """source(tokenizer, **generation_config) saves a model with that tokenizer."""
    numbers = itertools.count()

    def save(tokenizer, family="llama", vocab_size=384, **generation):
        folder = tmp_path / f"source-{next(numbers)}"
        ends = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
        tiny.build(family, vocab_size=vocab_size, **ends).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        (folder / "generation_config.json").write_text(json.dumps(generation))
        return folder

    return save


@pytest.fixture
def started(run):
    return lambda folder: _llama_cpp.start(gguf_file(run(folder, format="gguf").output))


def load(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)


def remarks(folder):
    return bitlathe.plan(folder, format="gguf").runtimes[0].remarks


def chat_ids(tokenizer, messages=MESSAGES, **options):
    return tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False, **options
    )


def with_turns(tokenizer, template=TURNS, **flags):
    tokenizer.add_tokens([AddedToken(t, **flags) for t in ("<|open|>", "<|shut|>")], True)
    tokenizer.chat_template = template
    return tokenizer


def printed(running, token):
    """What the server returns when the model writes this token."""
    return running._complete("a", n_predict=1, logit_bias=[[token, 1e6]])["content"]


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("splitter", ["gemma", "sentencepiece"])
@pytest.mark.parametrize("normalized", [False, True])
def test_added_runs_of_spaces_are_spaces(splitter, normalized, source, started):
    tokenizer = trained_tokenizer(splitter)
    runs = ["▁" * length for length in (2, 3, 4, 9)]
    assert {run in tokenizer.get_vocab() for run in runs} == {True, False}
    tokenizer.add_tokens([AddedToken(run, normalized=normalized) for run in runs])
    tokenizer = load(folder := source(tokenizer))
    with started(folder) as running:
        ids = running.tokenize(CODE)
        assert ids == tokenizer(CODE).input_ids
        assert running.decode(ids).strip() == CODE
        for run in runs:
            assert printed(running, tokenizer.convert_tokens_to_ids(run)) == " " * len(run)


@pytest.mark.parametrize("splitter", ["qwen2", "gemma"])
def test_added_words_are_found_and_printed(splitter, source, started):
    tokenizer = trained_tokenizer(splitter)
    words = ["naïve", "two words", "日本語", "\t\t", "[größe]"]
    tokenizer.add_tokens(words)
    tokenizer = load(folder := source(tokenizer))
    text = f"The {', '.join(words)} turn"
    with started(folder) as running:
        assert running.tokenize(text) == tokenizer(text).input_ids
        assert running.decode(running.tokenize(text)) == text


def test_an_added_token_that_is_also_a_byte_prints_as_that(source, started):
    tokenizer = trained_tokenizer("qwen2")
    # The first is how 0xE9 is spelt, with which 长 begins. The second begins with a space.
    tokenizer.add_tokens(["é", "Ġchuck"])
    ids = tokenizer("长Ġchuck").input_ids
    with started(source(tokenizer)) as running:
        assert running.decode(ids) == tokenizer.decode(ids) == "长 chuck"


def test_tags_stay_visible_and_markers_hidden(source, started):
    tokenizer = with_turns(trained_tokenizer("qwen2"))
    tags = ["<think>", "</think>", "<tool_call>", "[TOOL_CALLS]", "<SOLUTION>", "</SOLUTION>"]
    tokenizer.add_special_tokens({"additional_special_tokens": tags})
    ids = tokenizer.convert_tokens_to_ids([*tags, "<|open|>", "<s>"])
    with started(source(tokenizer)) as running:
        assert [printed(running, token) for token in ids] == [*tags, "", ""]
        assert running.tokenize("".join(tags)) == ids[:-2]


@pytest.mark.parametrize("splitter", ["qwen2", "gemma"])
def test_a_prompt_stays_open(splitter, source, started):
    tokenizer = trained_tokenizer(splitter)
    tokenizer.add_bos_token = tokenizer.add_eos_token = True
    tokenizer = load(folder := source(tokenizer))
    *opened, end = tokenizer("The lathe").input_ids
    assert (opened[0], end) == (tokenizer.bos_token_id, tokenizer.eos_token_id)
    with started(folder) as running:
        assert running.tokenize("The lathe") == opened
    assert not remarks(folder)


@pytest.mark.parametrize("legacy", [False, True])
def test_a_sentencepiece_chat_has_the_same_ids(legacy, source, started):
    folder = source(with_turns(trained_tokenizer("sentencepiece")))
    edit(folder / "tokenizer_config.json", legacy=legacy)
    tokenizer = load(folder)
    assert (tokenizer.tokenize("<|open|>user")[1] == "u") != legacy
    with started(folder) as running:
        assert running.prompt(Chat(MESSAGES)) == chat_ids(tokenizer)
        assert (running.tokenize("The") == tokenizer("The").input_ids) == legacy
    assert any(r.startswith("in a plain prompt it feeds") for r in remarks(folder)) != legacy
    assert not any("chat" in remark for remark in remarks(folder))


def test_a_sentencepiece_base_model_keeps_its_first_space(source, started):
    tokenizer = load(folder := source(trained_tokenizer("sentencepiece")))
    with started(folder) as running:
        assert running.tokenize("The lathe") == tokenizer("The lathe").input_ids
        assert running.tokenize("</s>user") != tokenizer("</s>user").input_ids
    (remark,) = remarks(folder)
    assert remark.startswith("beside an added token it feeds")


@pytest.mark.parametrize("opening", ["", "{{ bos_token }}"])
def test_a_chat_has_the_bos_that_its_template_writes(opening, source, started):
    tokenizer = with_turns(tiny.tokenizer(), opening + TURNS)
    with started(folder := source(tokenizer)) as running:
        assert running.prompt(Chat(MESSAGES)) == chat_ids(tokenizer)
        assert (running.tokenize("a") == tokenizer("a").input_ids) == bool(opening)
    assert bool(remarks(folder)) != bool(opening)


@pytest.mark.parametrize(
    ("flags", "has_phi3_tokens", "is_same"),
    [
        ({"rstrip": True}, True, True),
        ({"rstrip": True}, False, False),
        ({"lstrip": True}, False, False),
        ({}, True, True),
    ],
    ids=str,
)
def test_stripped_spaces_are_the_same_or_named(flags, has_phi3_tokens, is_same, source, started):
    tokenizer = with_turns(trained_tokenizer("qwen2"), **flags)
    # A token that strips, and that no chat has, must not make the others strip.
    tokenizer.add_tokens([AddedToken("<mask>", rstrip=True)], True)
    tokenizer.add_tokens(["<unk>", "<|endoftext|>"] * has_phi3_tokens, True)
    with started(folder := source(tokenizer)) as running:
        assert (running.prompt(Chat(MESSAGES)) == chat_ids(tokenizer)) == is_same
    assert any(remark.startswith("in a chat it feeds") for remark in remarks(folder)) != is_same


def test_a_normalizer_is_named_or_refused(source, started):
    tokenizer = trained_tokenizer("qwen2")
    tokenizer.backend_tokenizer.normalizer = normalizers.NFC()
    apart = unicodedata.normalize("NFD", "é")
    with started(folder := source(tokenizer)) as running:
        assert running.tokenize("é") == tokenizer("é").input_ids
        assert running.tokenize(apart) != tokenizer(apart).input_ids
    (remark,) = remarks(folder)
    assert "NFC" in remark

    sentencepiece = trained_tokenizer("gemma").backend_tokenizer
    for backend in (tokenizer.backend_tokenizer, sentencepiece):
        for normalizer in (normalizers.NFKC(), normalizers.Replace("\t", " ")):
            backend.normalizer = normalizer
            with pytest.raises(ModelError, match="split text"):
                remarks(source(transformers.PreTrainedTokenizerFast(tokenizer_object=backend)))


def test_sentencepiece_without_its_bytes_is_refused(source):
    tokenizer = transformers.LlamaTokenizer(vocab={"<unk>": 0, "<s>": 1, "</s>": 2, "a": 3})
    with pytest.raises(ModelError, match="split text"):
        remarks(source(tokenizer))


def test_a_byte_level_file_that_names_llamas_class(source, started):
    tokenizer = trained_tokenizer("llama-bpe")
    edit(
        (folder := source(tokenizer)) / "tokenizer_config.json",
        tokenizer_class="LlamaTokenizerFast",
    )
    text = "The lathe's\n  spindles, 日本"
    with started(folder) as running:
        assert running.tokenize(text) == tokenizer(text).input_ids
        assert running.decode(tokenizer(text).input_ids) == text


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (
            {"temperature": 0.25, "top_p": 0.5, "top_k": 7, "min_p": 0, "repetition_penalty": 1.5},
            {"temperature": 0.25, "top_p": 0.5, "top_k": 7, "min_p": 0, "repeat_penalty": 1.5},
        ),
        ({"do_sample": False, "top_k": None}, {"temperature": 0, "top_k": 40}),
        ({"do_sample": True, "top_k": 64}, {"temperature": 1, "top_k": 64, "top_p": 1}),
    ],
    ids=["stated", "greedy", "implied"],
)
def test_the_sampling_defaults_reach_llama_cpp(settings, expected, source, started):
    with started(source(tiny.tokenizer(), **settings)) as running:
        used = running._server.ask("/props")["default_generation_settings"]["params"]
    assert {name: used[name] for name in expected} == expected


def test_a_sampling_default_that_is_no_number_is_refused(source):
    with pytest.raises(ModelError, match="'warm' for temperature: make it a number"):
        remarks(source(tiny.tokenizer(), temperature="warm"))


def test_tokens_past_the_embeddings_are_left_out(source, started):
    template = TURNS + "{% if images %}<image_soft_token>{% endif %}"
    tokenizer = with_turns(trained_tokenizer("gemma"), template)
    size = len(tokenizer)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image_soft_token>"]})
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    with started(folder := source(tokenizer, "gemma3_text", size)) as running:
        assert running.prompt(Chat(MESSAGES)) == chat_ids(tokenizer)
        assert max(running.tokenize("<image_soft_token>[PAD]")) < size
    assert any("lacks the token '<image_soft_token>' and 1 more" in r for r in remarks(folder))


@pytest.mark.parametrize("need", ["template", "eos_token", "generation_config"])
def test_a_needed_token_past_the_embeddings_is_refused(need, source):
    tokenizer = trained_tokenizer("gemma")
    size = len(tokenizer)
    tokenizer.add_tokens(["<|new|>"], True)
    tokenizer.chat_template = "<|new|>{{ messages[0].content }}" if need == "template" else None
    tokenizer.eos_token = "<|new|>" if need == "eos_token" else tokenizer.eos_token
    ends = [size] if need == "generation_config" else None
    with pytest.raises(ModelError, match=r"need '<\|new\|>'.*resize_token_embeddings"):
        remarks(source(tokenizer, vocab_size=size, eos_token_id=ends))


@pytest.mark.parametrize(
    "file", ["tokenizer_config.json", "chat_template.json", "processor_config.json"]
)
def test_the_template_is_found_wherever_it_is(file, source, started):
    tokenizer = with_turns(trained_tokenizer("qwen2"))
    folder = source(tokenizer)
    (folder / "chat_template.jinja").unlink()
    if not (folder / file).exists():
        (folder / file).write_text("{}")
    edit(folder / file, chat_template=TURNS)
    with started(folder) as running:
        assert running.prompt(Chat(MESSAGES)) == chat_ids(tokenizer)
        assert running.stops_at(tokenizer.convert_tokens_to_ids("<|shut|>"))


def test_a_processors_template_that_takes_only_parts(source, started):
    parts = "{% for part in m.content %}{{ part['text'] }}{% endfor %}"
    template = TURNS.replace("{{ m.content }}", parts)
    tokenizer = with_turns(trained_tokenizer("qwen2"))
    folder = source(tokenizer)
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    with started(folder) as running:
        assert running.prompt(Chat(MESSAGES)) == chat_ids(tokenizer)
        assert running.stops_at(tokenizer.convert_tokens_to_ids("<|shut|>"))


@pytest.mark.parametrize("as_files", [True, False])
def test_named_templates(as_files, source, started):
    listing = "{% for tool in tools %}Use {{ tool.function.name }}. {% endfor %}"
    templates = {"default": TURNS, "tool_use": listing + TURNS}
    tokenizer = with_turns(trained_tokenizer("qwen2"), templates if as_files else None)
    folder = source(tokenizer)
    if not as_files:
        named = [{"name": name, "template": text} for name, text in templates.items()]
        edit(folder / "tokenizer_config.json", chat_template=named)
    tools = [{"type": "function", "function": {"name": "turn", "parameters": {}}}]
    with started(folder) as running:
        assert running.prompt(Chat(MESSAGES)) == chat_ids(load(folder))
        assert running.prompt(Chat(MESSAGES, tools)) == chat_ids(load(folder), tools=tools)


def test_a_template_has_transformers_token_variables(source, started):
    tokenizer = with_turns(trained_tokenizer("qwen2"), "\n{{ bos_token }}{{ pad_token }}" + TURNS)
    tokenizer.bos_token = None
    tokenizer.add_special_tokens({"pad_token": '<"pad" é %}>'})
    with started(folder := source(tokenizer)) as running:
        assert running.prompt(Chat(MESSAGES)) == chat_ids(load(folder))


@pytest.mark.parametrize(
    ("turn", "is_special", "end"),
    [
        ("<|open|>{{ m.content }}\n<|shut|>\n", True, "<|shut|>"),
        ("<|open|>{{ m.content }}<|shut|>", False, "<|shut|>"),
        ("<|open|>{{ m.content }}</answer><|shut|>", True, "<|shut|>"),
        ("<|open|>{{ m.role }}: {{ m.content }}", True, "<|open|>"),
    ],
)
def test_it_stops_at_the_tokenizers_and_the_templates_end(turn, is_special, end, source, started):
    tokenizer = trained_tokenizer("qwen2")
    marks = ["<|open|>", "</answer>", "<|shut|>"]
    tokenizer.add_tokens(marks, special_tokens=is_special)
    tokenizer.add_special_tokens({"eos_token": "<|finis|>"})
    tokenizer.chat_template = "{% for m in messages %}" + turn + "{% endfor %}"
    number = tokenizer.convert_tokens_to_ids
    with started(source(tokenizer, eos_token_id=number("</s>"))) as running:
        stops = [text for text in (*marks, "<|finis|>", "</s>") if running.stops_at(number(text))]
        assert stops == [end, "<|finis|>", "</s>"]
        assert printed(running, number(end)) == ""


def test_the_file_lists_every_end_token(source, run):
    tokenizer = with_turns(tiny.tokenizer())
    output = run(source(tokenizer, eos_token_id=[1, 2]), format="gguf").output
    listed = gguf.GGUFReader(gguf_file(output)).fields["tokenizer.ggml.eos_token_ids"].contents()
    assert listed == [tiny.EOS, tokenizer.convert_tokens_to_ids("<|shut|>"), 1, 2]
