"""A run loses none of the user's files, and publishes neither those nor their paths."""

import json
import os
import shutil

import pytest
import tiny
from outputs import Recorder, edit_json, files
from readers import ROOT

import bitlathe
from bitlathe.errors import DataError, OutputError

GPTQ_CONFIG = json.dumps({"quant_method": "gptq", "bits": 4, "group_size": 32})
BRIEF = {"nsamples": 2, "seqlen": 32}


def kept(output):
    return {path.name: path.read_bytes() for path in output.glob(".bitlathe-kept/*/*")}


@pytest.fixture
def rows(tmp_path, request):
    (tmp_path / "private").mkdir()
    path = tmp_path / f"private/rows-{request.node.name}.jsonl"
    path.write_text("\n".join(json.dumps({"ids": row}) for row in tiny.token_rows().tolist()))
    return path


def test_a_recipe_in_the_output_folder_stays(llama, run, tmp_path):
    (output := tmp_path / "out").mkdir()
    (recipe := output / "quantize_config.json").write_text(GPTQ_CONFIG)
    options = {"recipe": recipe, "algo": "rtn", "overwrite": True}
    run(llama, output, format="auto_round", listeners=[heard := Recorder()], **options)
    assert recipe.read_text() == GPTQ_CONFIG
    assert any("yours: quantize_config.json" in notice for notice in heard.notices)

    run(llama, output, format="auto_gptq", **options)  # which writes a file of that name
    assert kept(output) == {"quantize_config.json": GPTQ_CONFIG.encode()}


def test_a_record_that_is_the_recipe_is_kept(llama, run):
    output = run(llama).output
    before = (output / "bitlathe.json").read_bytes()
    run(llama, output, recipe=output, bits=8, overwrite=True)
    assert kept(output) == {"bitlathe.json": before}


def test_only_what_a_run_wrote_unchanged_is_removed(llama, own_llama, run):
    for name in ("LICENSE", "NOTICE"):
        (own_llama / name).write_text("theirs")
    output = run(own_llama).output
    for name in ("LICENSE", "README.md", "generation_config.json", "report.html"):
        (output / name).write_text("mine")
    edit_json(output / "bitlathe.json", lambda record: record["recipe"].update(seed=1))
    run(llama, output, overwrite=True, listeners=[heard := Recorder()])
    assert (output / "LICENSE").read_text() == "mine" and not (output / "NOTICE").exists()
    assert kept(output).keys() == {
        "README.md",
        "generation_config.json",
        "report.html",
        "report.json",  # which has no digest, and a changed record cannot vouch for
        "bitlathe.json",
    }
    assert any("yours: LICENSE" in notice for notice in heard.notices)
    assert any(".bitlathe-kept" in notice for notice in heard.notices)


def test_another_tools_model_is_set_aside_whole(llama, run, tmp_path):
    output = tiny.save(tiny.build(), tmp_path / "out", max_shard_size="100KB")
    before = files(output)
    run(llama, output, overwrite=True)
    assert kept(output) == before
    assert bitlathe.verify(output).problems == []


def test_an_output_of_the_first_release_is_replaced(llama, run, tmp_path):
    output = shutil.copytree(ROOT / "tests/released/0.1.0/finished", tmp_path / "out")
    for path in output.iterdir():
        os.utime(path, (1000, 1000))
    (output / "README.md").write_text("mine")
    run(llama, output, overwrite=True)
    assert kept(output).keys() == {"README.md", "bitlathe.json"}


def test_only_what_the_model_needs_is_copied(own_llama, run, tmp_path):
    private = [
        *("1_old_run/config.json", "README.txt", "README_internal_notes.txt", "chat_template.py"),
        *("data/customers.csv", "data_preprocessing_v2.py", "license_keys.txt"),
        *("modeling_notes.py", "my_processor_config.json", "notes.txt"),
        *("notice_to_customers.csv", "optimizer.safetensors", "templates/letter.jinja"),
        *("tokenizer.model.bak", "train.py", "trainer_state.json", "x/README.md"),
    ]
    texts = {"own_tokenizer.py": "from .helper import a", "helper.py": ""}
    texts |= dict.fromkeys(["LICENSE.txt", "LICENSE-APACHE-2.0", "NOTICE", "USE_POLICY.md"], "")
    for name, text in (dict.fromkeys(private, "") | texts).items():
        (own_llama / name).parent.mkdir(exist_ok=True)
        (own_llama / name).write_text(text)
    classes = {"AutoTokenizer": ["own_tokenizer.Own", None]}
    edit_json(own_llama / "tokenizer_config.json", lambda config: config.update(auto_map=classes))
    result = run(own_llama)
    first = files(result.output)
    for name in private:
        (result.output / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(own_llama / name, result.output / name)
    converted = bitlathe.convert(result.output, tmp_path / "other", format="auto_gptq", quiet=True)
    for written in (first, files(converted.output)):
        assert texts.keys() <= written.keys() and not written.keys() & private
    assert f"does not need them: {', '.join(private)}." in " ".join(result.plan.notes)
    assert not any(b"customers" in path.read_bytes() for path in converted.output.iterdir())


@pytest.mark.parametrize(
    "name",
    [
        *("adapter_config.json", "adapter_model.safetensors", "added_tokens.json"),
        *("pytorch_model.bin", "additional_chat_templates/tool_use.jinja", "modules.json"),
    ],
)
def test_what_a_loader_would_take_for_the_models_is_in_the_way(name, llama, run, tmp_path):
    (path := tmp_path / "out" / name).parent.mkdir(parents=True)
    path.write_text("mine")
    with pytest.raises(OutputError, match=f"already holds {name}"):
        run(llama, tmp_path / "out")
    run(llama, tmp_path / "out", overwrite=True)
    assert not path.exists()
    assert (tmp_path / "out/.bitlathe-kept/1" / name).read_text() == "mine"


@pytest.mark.parametrize("format", ["auto_round", "gguf"])
def test_no_path_is_published_and_the_run_repeats(format, own_llama, rows, run, tmp_path):
    edit_json(own_llama / "config.json", lambda config: config.update(_name_or_path=str(tmp_path)))
    data = {"dataset": rows, "dataset_column": "ids", **BRIEF}
    first = run(own_llama, algo="gptq", format=format, report_samples=1, **data).output
    converted = bitlathe.convert(first, tmp_path / "other", format="auto_gptq", quiet=True).output
    for path in [*first.iterdir(), *converted.iterdir()]:
        assert os.fsencode(tmp_path) not in path.read_bytes(), path.name
    assert bitlathe.evaluate(converted, nsamples=1, seqlen=16).kl_divergence > 0
    assert files(run(own_llama, recipe=first, report_samples=1).output) == files(first)

    moved = rows.rename(tmp_path / rows.name)
    with pytest.raises(DataError, match=r", \./rows-.*\.jsonl, is not here: pass it as --dataset"):
        run(own_llama, recipe=first)
    assert files(run(own_llama, recipe=first, dataset=moved, report_samples=1).output) == files(
        first
    )


def test_a_data_file_with_a_latin_1_name(llama, rows, run):
    odd = rows.rename(rows.with_name(os.fsdecode(b"caf\xe9.jsonl")))
    output = run(llama, algo="gptq", dataset=odd, dataset_column="ids", **BRIEF).output
    assert "caf" in (output / "README.md").read_text()
    assert files(run(llama, recipe=output).output) == files(output)


@pytest.mark.parametrize("odd", ["source", "output"])
def test_a_folder_with_a_latin_1_name_is_refused_at_once(odd, llama, run, tmp_path):
    folders = {"source": tmp_path / "source", "output": tmp_path / "out"}
    folders[odd] = tmp_path / os.fsdecode(b"caf\xe9")
    shutil.copytree(llama, folders["source"])
    with pytest.raises(bitlathe.BitlatheError, match=r"not UTF-8.*rename"):
        run(*folders.values(), listeners=[heard := Recorder()])
    assert not heard.resumed


def test_another_model_in_the_folder_is_neither_read_nor_counted(llama, run):
    output = run(llama, scheme="Q8_0").output
    (output / "another.gguf").write_bytes(b"not ours")
    quality = bitlathe.evaluate(output, nsamples=1, seqlen=16)
    assert quality.size == (output / "model-Q8_0.gguf").stat().st_size


def test_an_access_token_and_paths_in_a_config_are_not_published(own_llama, run, tmp_path):
    saved = {"token": "hf_secret", "special_tokens_map_file": str(tmp_path / "map.json")}
    for name in ("config.json", "tokenizer_config.json"):
        edit_json(own_llama / name, lambda settings: settings.update(saved))
    for content in (path.read_text(errors="ignore") for path in run(own_llama).output.iterdir()):
        assert "hf_secret" not in content and str(tmp_path) not in content


def test_a_trainers_card_loses_its_local_paths_alone(own_llama, run):
    public = "See https://example.com/data/set and [more](docs/home/a.md)."
    (own_llama / "README.md").write_text(
        f"Tuned from /home/bob/base on C:\\bob\\rows.csv\n{public}"
    )
    card = (run(own_llama).output / "README.source.md").read_text()
    assert "bob" not in card and public in card
