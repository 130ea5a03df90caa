"""Calibration rows that hold images."""

import io
import json

import pytest
import tiny
import transformers as tf
from outputs import Recorder, files
from PIL import Image

import bitlathe
from bitlathe.contracts import LayerSpec, Slot
from bitlathe.errors import DataError
from bitlathe_multimodal import MultimodalOptions
from bitlathe_multimodal._adapter import Multimodal

TEMPLATE = (
    "{% for m in messages %}{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endfor %}"
)
QUESTION = " ".join(["What is in the picture?"] * 6)


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("llava"), tiny.tokenizer(TEMPLATE)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    model = tiny.build("llava")
    model.config.image_token_index = tokenizer.convert_tokens_to_ids("<image>")
    model.save_pretrained(folder)
    pictures = tf.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
    sizes = {
        "patch_size": 8,
        "num_additional_image_tokens": 1,
        "vision_feature_select_strategy": "default",
    }
    tf.LlavaProcessor(pictures, tokenizer, chat_template=TEMPLATE, **sizes).save_pretrained(folder)
    return folder


def weights(result):
    return files(result.output)["model.safetensors"]


def test_every_way_to_give_an_image(llava, run, readers, tmp_path):
    picture, encoded = Image.new("RGB", (20, 20), "red"), io.BytesIO()
    picture.save(tmp_path / "red.png")
    picture.save(encoded, "PNG")
    (tmp_path / "rows.jsonl").write_text(json.dumps({"image": "red.png", "text": QUESTION}))
    result = run(llava, algo="lathe", dataset=tmp_path / "rows.jsonl")
    assert result.calibration_tokens == 1 + 4 + len(QUESTION)
    assert readers.fault(result) is None
    assert files(result.output)["processor_config.json"] == files(llava)["processor_config.json"]

    parts = [{"type": "image", "image": picture}, {"type": "text", "text": QUESTION}]
    for row in (
        {"messages": [{"role": "user", "content": parts}]},
        {"conversations": [{"from": "human", "value": f"<image>{QUESTION}"}], "images": [picture]},
        {"text": QUESTION, "image": {"bytes": encoded.getvalue(), "path": None}},
    ):
        assert weights(run(llava, algo="lathe", dataset=[row])) == weights(result)
    other = {"text": QUESTION, "image": Image.new("RGB", (20, 20), "blue")}
    assert weights(run(llava, algo="lathe", dataset=[other])) != weights(result)


def test_images_tokens_are_explained_and_their_size_can_be_set(llava, llama, run):
    rows = [{"text": QUESTION, "image": Image.effect_noise((40, 20), 64)}] * 2
    small = run(llava, algo="gptq", dataset=rows, image_size=8, listeners=[heard := Recorder()])
    told = [notice for notice in heard.notices if "image" in notice]
    assert len(told) == 2 and "saves no tokens" in told[0]
    assert f"has {5 + len(QUESTION)} tokens, and about 4 of them" in told[1]
    assert weights(small) != weights(run(llava, algo="gptq", dataset=rows))
    with pytest.raises(bitlathe.errors.RecipeError, match="takes no images"):
        bitlathe.plan(llama, image_size=8)


def test_text_rows_pass_through_a_template_that_wants_parts(llava, run):
    result = run(llava, algo="gptq", dataset=[[{"role": "user", "content": "hello"}]])
    assert result.calibration_tokens == len("hello") + 2


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"text": "a", "image": "absent.png"}, "Cannot read the image absent.png"),
        ({"text": "<image><image>", "image": b"x"}, "1 images, and places for 2"),
    ],
)
def test_bad_image_rows(row, cause, llava, run):
    with pytest.raises(DataError, match=cause):
        run(llava, algo="gptq", dataset=[row])


def test_generation_branches_stay_in_float(saved):
    layout = bitlathe.plan(saved("llava")).layout
    name = "model.language_model.layers.0.mlp_moe_gen.up_proj"
    layout.layers[name] = LayerSpec(name=name, disk_name=name, shape=(64, 64), weight=Slot(name))
    Multimodal(MultimodalOptions()).bitlathe_describe_model(layout)
    assert "never reaches" in layout.layers[name].float_reason


def test_a_tower_cannot_be_targeted(saved):
    with pytest.raises(bitlathe.errors.RecipeError, match="part of a tower"):
        bitlathe.plan(saved("llava"), layer=["vision_tower:bits=8"])
