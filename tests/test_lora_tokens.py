"""A LoRA's added tokens, chat template and end token reach the output."""

import json
import shutil

import pytest
import tiny
import torch
import transformers
from loras import (
    IDS,
    TIED,
    assert_runs_as,
    fine_tune,
    float_model,
    load,
    peft,
    source_files,
    step,
    train,
)
from outputs import edit_json, tensors

import bitlathe
from bitlathe.errors import ModelError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
TABLES = ["embed_tokens", "lm_head"]
NEW = list(range(288, 293))
WITH_NEW = torch.cat([IDS, torch.tensor([NEW, NEW])], 1)

WAYS = {
    "frozen tables": {},
    "both saved": {"modules_to_save": TABLES},
    "embeddings saved": {"modules_to_save": ["embed_tokens"]},
    "head saved": {"modules_to_save": ["lm_head"]},
    "saved as one": {"modules_to_save": TABLES, "ensure_weight_tying": True},
    "LoRA on embeddings": {"target_modules": ["embed_tokens"]},
    "LoRA on the head": {"target_modules": ["lm_head"]},
    "LoRA on both": {"target_modules": TABLES},
    "LoRA on both as one": {"target_modules": TABLES, "ensure_weight_tying": True},
    "tokens": {"trainable_token_indices": [NEW[2], 7, NEW[4]]},
    "tokens of both": {"trainable_token_indices": dict.fromkeys(TABLES, NEW)},
    "tokens apart": {"trainable_token_indices": {"embed_tokens": NEW, "lm_head": [7]}},
    "tokens, LoRA on the head": {"trainable_token_indices": NEW, "target_modules": ["lm_head"]},
}
KEEP_THE_TIE = ["frozen tables", "saved as one", "LoRA on both as one", "tokens", "tokens of both"]


def resized(base, size=293, **options):
    model = load(base)
    model.resize_token_embeddings(size, **options)
    return model


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("config", [{}, TIED], ids=["untied", "tied"])
def test_added_tokens_are_merged_however_they_were_trained(way, config, saved, tmp_path):
    # PEFT saves only a table that has a plain LoRA, so the other's new rows must be the usual ones.
    is_lost = not config and way in ("LoRA on embeddings", "LoRA on the head")
    is_lost |= way == "tokens, LoRA on the head"
    model = resized(saved(**config), mean_resizing=False)
    for table in (model.get_input_embeddings(), model.lm_head) if is_lost else ():
        table.weight[NEW] = table.weight[: NEW[0]].mean(0)
    tuned = train(model, **WAYS[way])
    tuned.save_pretrained(tmp_path)
    assert_runs_as(tuned, tmp_path, ids=WITH_NEW)
    merged = source_files(tmp_path)
    assert merged.config["tie_word_embeddings"] == (bool(config) and way in KEEP_THE_TIE)
    assert any("mean row" in note for note in merged.notes) == is_lost


@pytest.mark.parametrize(
    ("family", "size", "multiple", "settings"),
    [
        ("llama", 260, None, {"modules_to_save": TABLES}),
        ("llama", 260, None, {"target_modules": ["embed_tokens"]}),
        ("llama", 293, 64, {"modules_to_save": TABLES}),
        ("gemma3", 293, None, {"modules_to_save": TABLES}),
        ("llava", 293, None, {"trainable_token_indices": NEW}),
    ],
)
def test_a_vocabulary_may_shrink_or_be_padded(family, size, multiple, settings, saved, tmp_path):
    tuned = train(resized(saved(family), size, pad_to_multiple_of=multiple), **settings)
    tuned.save_pretrained(tmp_path)
    assert_runs_as(tuned, tmp_path, ids=WITH_NEW.clamp(max=size - 1))


def test_tokens_that_are_saved_without_the_tables_are_added(saved, tmp_path):
    tuned = train(resized(saved(**TIED)), trainable_token_indices=NEW)
    tuned.save_pretrained(tmp_path, save_embedding_layers=False)
    assert_runs_as(tuned, tmp_path, ids=WITH_NEW)
    edit_json(tmp_path / "adapter_config.json", lambda c: c.update(trainable_token_indices=[1]))
    with pytest.raises(ModelError, match=r"holds 5 trained tokens .* lists 1"):
        bitlathe.plan(tmp_path)


def test_an_adapter_of_tokens_alone_is_merged(saved, tmp_path):
    settings = peft.TrainableTokensConfig(token_indices=NEW)
    tuned = step(peft.get_peft_model(resized(saved(**TIED)), settings))
    tuned.save_pretrained(tmp_path)
    assert_runs_as(tuned, tmp_path, ids=WITH_NEW)


def test_the_output_has_the_added_tokens_and_stops_at_the_new_end_token(saved, run, tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens([f"<{number}>" for number in range(len(tokenizer), 292)])
    tokenizer.add_special_tokens({"eos_token": "<|done|>"})
    tuned = train(resized(saved(), len(tokenizer)), modules_to_save=TABLES)
    # Teach it to end after the prompt.
    state = tuned(input_ids=IDS[:1], output_hidden_states=True).hidden_states[-1][0, -1]
    tuned.get_output_embeddings().weight[292] = state / 4
    tuned.save_pretrained(tmp_path / "lora")
    tokenizer.save_pretrained(tmp_path / "lora")

    output = run(tmp_path / "lora", bits=8).output
    model, expected = bitlathe.load(output, device="cpu"), tuned(input_ids=WITH_NEW).logits
    assert model(WITH_NEW).logits.dist(expected) < 0.03 * expected.norm()
    assert transformers.AutoTokenizer.from_pretrained(output).eos_token_id == 292
    assert tensors(output)["lm_head.weight"].shape == (293, 64)
    settings = transformers.GenerationConfig.from_pretrained(output)
    settings.max_new_tokens = 5
    assert model.generate(IDS[:1], generation_config=settings)[0, 24:].tolist() == [292]


OWN = "{% for m in messages %}[{{ m.role }}] {{ m.content }}</s>{% endfor %}"


def write_json(path, **document):
    path.write_text(json.dumps(document))


def inline(folder, template):
    """As transformers 4 saved it."""
    tiny.tokenizer(template).save_pretrained(folder, save_jinja_files=False)
    (folder / "chat_template.jinja").unlink(missing_ok=True)


PLACES = {
    "whole tokenizer": lambda folder: tiny.tokenizer(OWN).save_pretrained(folder),
    "inline": lambda folder: inline(folder, OWN),
    "inline, by name": lambda folder: inline(folder, {"default": OWN, "tool_use": "TOOLS"}),
    "no vocabulary": lambda folder: (inline(folder, OWN), (folder / "tokenizer.json").unlink()),
    "bare setting": lambda folder: write_json(folder / "tokenizer_config.json", chat_template=OWN),
    "bare file": lambda folder: (folder / "chat_template.jinja").write_text(OWN),
    "processor's": lambda folder: write_json(folder / "chat_template.json", chat_template=OWN),
}


@pytest.fixture(scope="module")
def plain_lora(saved, tmp_path_factory):
    with torch.no_grad():
        fine_tune(saved(), folder := tmp_path_factory.mktemp("lora"))
    return folder


@pytest.fixture(params=["in files", "inline"])
def base(request, own_llama):
    templates = {"default": tiny.TEMPLATE, "tool_use": "THE BASE'S"}
    if request.param == "inline":
        inline(own_llama, templates)
    else:
        tiny.tokenizer(templates).save_pretrained(own_llama)
    return own_llama


@pytest.mark.parametrize("place", PLACES)
def test_the_loras_template_takes_the_place_of_the_bases(place, base, plain_lora, tmp_path):
    PLACES[place](lora := shutil.copytree(plain_lora, tmp_path / "lora"))
    merged = source_files(base, lora)
    tokenizer = transformers.AutoTokenizer.from_pretrained(merged.folder)
    assert tokenizer.get_chat_template() == OWN
    assert "THE BASE'S" not in str(tokenizer.chat_template)
    assert (tokenizer.bos_token_id, tokenizer.eos_token_id) == (tiny.BOS, tiny.EOS)


def test_a_tokenizer_without_a_template_keeps_the_bases(base, plain_lora, tmp_path):
    tiny.tokenizer(None).save_pretrained(lora := shutil.copytree(plain_lora, tmp_path / "lora"))
    merged = source_files(base, lora)
    tokenizer = transformers.AutoTokenizer.from_pretrained(merged.folder)
    assert tokenizer.get_chat_template() == tiny.TEMPLATE


def test_the_template_and_end_token_of_bare_settings_reach_every_format(
    own_llama, plain_lora, run, tmp_path
):
    from gguf import GGUFReader

    write_json(own_llama / "special_tokens_map.json", bos_token="<s>", eos_token="</s>")
    lora = shutil.copytree(plain_lora, tmp_path / "lora")
    write_json(lora / "tokenizer_config.json", chat_template=OWN, eos_token="<s>")
    for format in ("auto_round", "mlx", "gguf"):
        output = run(own_llama, lora=lora, format=format).output
        tokenizer = transformers.AutoTokenizer.from_pretrained(output)
        assert (tokenizer.chat_template, tokenizer.eos_token) == (OWN, "<s>")
    fields = GGUFReader(next(output.glob("*.gguf"))).fields
    assert fields["tokenizer.chat_template"].contents() == OWN


@pytest.mark.long
def test_a_real_models_lora_with_added_tokens_has_pefts_logits(run, tmp_path):
    name = "ibm-granite/granite-4.0-350m"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.add_tokens(["<|plan|>", "<|/plan|>"], special_tokens=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model.resize_token_embeddings(len(tokenizer))
    text = "<|plan|>First boil the water, then add the pasta.<|/plan|> Dinner is ready at eight."
    ids = tokenizer(text, return_tensors="pt").input_ids
    untuned = model(ids).logits
    tuned = train(model, size=0.002, target_modules="all-linear", modules_to_save=TABLES)
    tuned.save_pretrained(tmp_path / "lora")
    tokenizer.save_pretrained(tmp_path / "lora")
    expected = tuned(input_ids=ids).logits
    del tuned, model
    assert float_model(tmp_path / "lora")(ids).logits.dist(expected) < 1e-4 * expected.norm()

    output = run(tmp_path / "lora", scheme="Q8_0").output
    assert transformers.AutoTokenizer.from_pretrained(output)(text).input_ids == ids[0].tolist()
    error = bitlathe.load(output, device="cpu")(ids).logits.dist(expected) / expected.norm()
    assert error < 0.03
    assert error < untuned.dist(expected) / expected.norm() / 3
