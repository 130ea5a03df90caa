"""Recipe files as people save them, and files that are no recipes at all."""

import contextlib
import copy
import json

import configs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bitlathe
from bitlathe._plugins.discovery import Catalog
from bitlathe._recipe.documents import parse_document, read_document
from bitlathe._recipe.files import read_recipe
from bitlathe._recipe.merging import make_request
from bitlathe.errors import RecipeError

CATALOG = Catalog()
DOCUMENTS = [
    configs.dynamic_act_order(1),
    configs.autoround_as_gptq(1),
    configs.routers_by_regex(1),
    {
        "quant_method": "gptq",
        "bits": 4,
        "desc_act": True,
        "dynamic": {"+:a": {"bits": 8}},
        "meta": {"mse": 1},
    },
    {
        "quant_method": "compressed-tensors",
        "config_groups": {"g": configs.group(["Linear"], observer="mse")},
    },
]
SAVED_AS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without bom": lambda text: text.encode("utf-16-le"),
    "windows-1252": lambda text: f"Réglages\n{text}".encode("cp1252"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "blank rows": lambda text: ("\n" + text.replace("\n", "\n\n")).encode(),
    "title": lambda text: f"My settings\n{text}".encode(),
    "fenced": lambda text: f"```yaml\n{text}\n```\n".encode(),
    "case": lambda text: (
        text.replace("bits", "Bits")
        .replace("gptq", "GPTQ")
        .replace(": dynamic", ": Dynamic")
        .encode()
    ),
    "strings": lambda text: text.replace(": 128", ': "128"').replace(": true", ': "True"').encode(),
}


def test_a_folder_is_read_from_the_file_that_says_most(tmp_path):
    files = {
        "config.json": {"quantization_config": {"quant_method": "gptq", "bits": 2}},
        "quantize_config.json": {"quant_method": "gptq", "bits": 8},
        "recipe.yaml": configs.dynamic_act_order(1),
    }
    for name, document in files.items():
        (tmp_path / name).write_text(configs.as_text(document))
        assert read_recipe(tmp_path, CATALOG) == read_recipe(document, CATALOG)


@pytest.mark.parametrize("variant", SAVED_AS)
@pytest.mark.parametrize("document", DOCUMENTS)
def test_the_way_a_file_is_saved_changes_nothing(document, variant, tmp_path):
    (tmp_path / "file").write_bytes(SAVED_AS[variant](configs.as_text(document)))
    assert read_recipe(tmp_path / "file", CATALOG) == read_recipe(document, CATALOG)


LAUGHS = "a0: &a0 [x, x]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(25)
)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "holds no settings"),
        (b'{"bits": 4,\n"bits": 8}', "twice"),
        (b"bits: 4\nbits: 8", "twice"),
        (b'{"bits": 4, "Bits": 8, "group_size": 32}', "twice"),
        (b'title\n{"bits": 4,\n"sym": tru}', "line 3"),
        (b'{"name": "\x81\x8d\x90"}', "UTF-8"),
        (b"a: !!python/object/apply:os.getcwd []", "cannot be read"),
        (b'{"a":' * 100 + b"1" + b"}" * 100, "deeper than the limit"),
        (b"a: " + b"[" * 100, "deeper than the limit"),
        (LAUGHS.encode(), "aliases"),
        (b" " * (33 << 20), "32 MB"),
    ],
    ids=range(11),
)
def test_a_bad_file_is_refused_with_its_cause(content, cause, tmp_path):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(RecipeError, match=cause):
        read_recipe(tmp_path / "file", CATALOG)


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("(", "not a valid regex"),
        ("(a{999}){999}", "repeats"),
        (r"(.|..|.\w)*(.*)*\2\1(?<=!)", "past the limit"),
    ],
)
def test_a_bad_regex_is_refused(pattern, cause, llama, monkeypatch):
    monkeypatch.setattr("bitlathe._recipe.patterns.MAX_SECONDS_PER_PATTERN", 0.1)
    with pytest.raises(RecipeError, match=cause):
        bitlathe.plan(llama, ignore=[f"re:{pattern}"])


scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5)
scalars |= st.sampled_from(["", "re:(", "W4A16", "dynamic", "Linear", "-1", 0, -1, 16])
values = st.recursive(
    scalars,
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3)
    ),
    max_leaves=5,
)


def places(node):
    members = (
        node.items()
        if isinstance(node, dict)
        else enumerate(node)
        if isinstance(node, list)
        else ()
    )
    return [place for key, value in members for place in [(node, key), *places(value)]]


@settings(max_examples=400)
@given(document=st.sampled_from(DOCUMENTS), data=st.data())
def test_a_damaged_config_raises_only_our_own_error(document, data):
    document = copy.deepcopy(document)
    for _ in range(data.draw(st.integers(1, 2))):
        parent, key = data.draw(st.sampled_from(places(document)))
        parent[key] = data.draw(values)
    with contextlib.suppress(RecipeError):
        request = make_request({"recipe": document}, CATALOG)
        assert json.dumps(request.recipe.model_dump(mode="json"), allow_nan=False)


@settings(max_examples=400)
@given(
    st.lists(
        st.sampled_from([*"{}[]:,|\"'\n -&*!#?a1\0", "!!int ", "<<: ", "2001-13-45", "a: "])
    ).map("".join)
)
def test_any_text_raises_only_our_own_error(text):
    with contextlib.suppress(RecipeError):
        assert isinstance(parse_document(text, "text"), dict)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("word", ["café", "€5", "½", "plain"])
def test_a_few_accents_are_read_rightly(word, encoding, tmp_path):
    (tmp_path / "file").write_bytes(f"name: {word}\nbits: 4\n".encode(encoding))
    assert read_document(tmp_path / "file") == {"name": word, "bits": 4}
