"""Every supported family runs block by block exactly, and reloads through a real reader."""

import re
from itertools import product

import pytest
import sweep
import tiny
import torch
from outputs import divergence, packed_layers, tensors
from readers import ROOT, llama_cpp_error, transformers_verdict

import bitlathe
from bitlathe.errors import RecipeError
from bitlathe.testing._bench import logits_block_by_block, opened

MULTIMODAL = ["gemma3", "llava", "qwen2_5_vl", "qwen3_vl_moe", "idefics3"]
FAMILIES = [*tiny.TEXT_FAMILIES, "gpt2", *MULTIMODAL]
FORMATS = ["auto_round", "auto_gptq", "compressed_tensors"]


@pytest.mark.parametrize("family", FAMILIES)
def test_block_by_block_equals_the_models_own_forward(family, saved, tmp_path):
    batches = [{"input_ids": tiny.token_rows(2, 24)}, {"input_ids": tiny.token_rows(2, 24, seed=1)}]
    batches += [tiny.image_batch(family)] if family in MULTIMODAL else []
    model, _ = opened(saved(family))
    whole = tiny.build(family)
    ours = logits_block_by_block(model, batches, tmp_path)
    for logits, batch in zip(ours, batches, strict=True):
        torch.testing.assert_close(
            logits, whole(**batch, use_cache=False).logits, atol=1e-4, rtol=1e-4
        )


def family_table():
    """The cells of the table in the docs, by family and format."""
    text = (ROOT / "docs/models.md").read_text()
    table = text[text.index("| Family |") :].partition("\n\n")[0]
    header, _, *rows = (line.strip("| ").split(" | ") for line in table.splitlines())
    formats = [name.strip("`") for name in header[1:]]
    return {
        (family.strip("`"), format): cell
        for families, *cells in rows
        for family in families.split(", ")
        for format, cell in zip(formats, cells, strict=True)
    }


def test_the_table_has_exactly_the_tested_families_and_formats():
    assert family_table().keys() == set(product(FAMILIES, [*FORMATS, "auto_awq", "gguf"]))


@pytest.mark.parametrize("format", [*FORMATS, pytest.param("auto_awq", marks=pytest.mark.long)])
@pytest.mark.parametrize("family", FAMILIES)
def test_transformers_loads_it_exactly_when_the_plan_says_so(family, format, saved, run, readers):
    algo = "lathe" if format == "auto_round" else "rtn"
    result = run(saved(family), algo=algo, format=format, force=True)
    readers.check_verdict(result)

    verdict = transformers_verdict(result)
    how = "through auto-round" if "AutoRoundConfig" in verdict.usage else "yes"
    assert family_table()[family, format] == ("no" if verdict.refusal else how)


@pytest.mark.long
@pytest.mark.parametrize(
    "family", [family for (family, _), cell in family_table().items() if "through" in cell]
)
def test_gptqmodel_fails_where_the_table_goes_through_auto_round(family, saved, run, readers):
    # auto-round is no way out for asymmetric layers, so the plan gives GPTQModel's reason.
    result = run(saved(family), format="auto_gptq", asym=True, force=True)
    assert "GPTQModel" in transformers_verdict(result).refusal
    readers.check_verdict(result)


@pytest.mark.parametrize("family", FAMILIES)
def test_llama_cpp_loads_it_unless_the_plan_refuses(family, saved, run, tmp_path):
    if family_table()[family, "gguf"] == "refused":
        with pytest.raises(RecipeError, match="gguf cannot hold the model type"):
            bitlathe.plan(saved(family), format="gguf")
        return
    assert family_table()[family, "gguf"] == "yes"
    # The prompt fits in mistral's sliding window.
    assert llama_cpp_error(run(saved(family), format="gguf").output, "lathe", tmp_path) < 0.03


@pytest.mark.parametrize("family", MULTIMODAL)
def test_towers_and_projectors_stay_as_they_are(family, saved, run):
    result = run(saved(family))
    source, output = tensors(saved(family)), tensors(result.output)
    towers = [name for name in source if any(w in name for w in ("vis", "projector", "connector"))]
    assert towers and all(torch.equal(source[name], output[name]) for name in towers)
    assert len(packed_layers(result.output)) == (32 if family == "qwen3_vl_moe" else 14)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_oss", "granitemoe", "mixtral", "llava"])
def test_load_at_8_bits_is_close_to_the_source(family, saved, run):
    ids = tiny.token_rows(2, 24)
    loaded = bitlathe.load(run(saved(family), bits=8).output, device="cpu")(input_ids=ids).logits
    source = tiny.build(family)(input_ids=ids).logits
    assert 0 < ((loaded - source).norm(dim=-1) / source.norm(dim=-1)).median() < 0.02


@pytest.mark.parametrize("family", ["llama4_text", "jetmoe", "longcat_flash"])
def test_experts_of_other_classes_are_quantized_too(family, run, readers, tmp_path):
    whole, batch = sweep.build(family), {"input_ids": tiny.token_rows(2, 24)}
    source = tiny.save(whole, tmp_path / "source")
    (ours,) = logits_block_by_block(opened(source)[0], [batch], tmp_path)
    torch.testing.assert_close(ours, whole(**batch, use_cache=False).logits, atol=1e-5, rtol=1e-4)
    plain, result = (run(source, algo=algo, force=True) for algo in ("rtn", "lathe"))
    assert min(result.tokens_per_expert.values()) > 0
    assert divergence(result) < divergence(plain)
    readers.check_verdict(result)
    if refusal := transformers_verdict(result).refusal:
        readers.check_verdict(run(source, ignore=re.findall(r"--ignore (\w+)", refusal)))


@pytest.mark.long
@pytest.mark.parametrize("family", sweep.FAMILIES)
def test_every_family_does_as_the_manual_says(family, tmp_path):
    assert sweep.outcome(family, tmp_path) == sweep.listed().get(family)
