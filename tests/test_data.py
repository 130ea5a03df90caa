"""Calibration data, from its source to the tokens that a model is given."""

import csv
import io
import json
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import pyarrow
import pyarrow.parquet
import pytest
import tiny
from outputs import Recorder, files
from tiny import BOS, EOS

import bitlathe
from bitlathe._data.batches import Encoder
from bitlathe._data.sources import read_rows
from bitlathe._jobs.evaluate import unseen_sequences
from bitlathe._recipe.record import read_record
from bitlathe.contracts import DataSource
from bitlathe.errors import DataError, RecipeError
from bitlathe.testing._bench import opened

FAILING = Path(__file__).parent / "failing"
TEXTS = ["one, two; three", 'a "café"\nin two lines', "x" * 70]
ROWS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
CHAT = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "yo"}]


@pytest.fixture
def encoder(llama):
    return Encoder(*opened(llama, runnable=False))


@pytest.fixture
def read(encoder):
    def sequences(source, length=32, **selectors):
        found = encoder.sequences(DataSource(source, **selectors), length)
        return [sequence["input_ids"][0].tolist() for sequence in found]

    return sequences


def table(rows, delimiter=","):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), delimiter=delimiter, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def test_short_rows_are_packed_behind_one_bos(read):
    sequences = read(TEXTS)
    assert [len(sequence) for sequence in sequences] == [32, 32, 32, 18]
    assert all(sequence[0] == BOS and BOS not in sequence[1:] for sequence in sequences)
    assert tiny.tokenizer().decode([t for s in sequences for t in s[1:]]) == "</s>".join(
        [*TEXTS, ""]
    )


FILES = {
    "a.jsonl": lines(ROWS),
    "a.json": json.dumps(ROWS, indent=1, ensure_ascii=False),
    "strings.json": json.dumps(TEXTS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "a.csv": table(ROWS),
    "semicolons.csv": table(ROWS, ";"),
    "one-column.CSV": table([{"text": text} for text in TEXTS], ";"),
    "a.tsv": table(ROWS, "\t"),
}
SAVED_AS = {
    "plain": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "blank rows": lambda text: (
        "\n\n" + text.replace("}\n", "}\n\n").replace("three\n", "three\n\n") + "\n\n"
    ).encode(),
    "title": lambda text: f"Exported rows, December\n{text}".encode(),
    "case": lambda text: text.replace("text", "Text").encode(),
}


@pytest.mark.parametrize("variant", SAVED_AS)
def test_the_way_a_file_is_saved_changes_nothing(variant, read, tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).write_bytes(SAVED_AS[variant](text))
        assert read(tmp_path / name) == read(TEXTS), name


def test_a_text_file_is_one_document(read, tmp_path):
    text = "a line of text\n" * 6000
    (tmp_path / "a.txt").write_bytes(text.replace("\n", "\r\n").encode("utf-16"))
    tokens = [t for sequence in read(tmp_path / "a.txt", 1000) for t in sequence[1:]]
    assert tiny.tokenizer().decode(tokens) == text


def test_parquet_and_data_set_folders(read, tmp_path):
    for split, rows in (("train", ROWS[:1]), ("validation", ROWS)):
        renamed = [{"body": row["text"], "text": "other"} for row in rows]
        pyarrow.parquet.write_table(
            pyarrow.Table.from_pylist(renamed), tmp_path / f"{split}.parquet"
        )
    assert read(tmp_path / "validation.parquet", column="Body") == read(TEXTS)
    card = "---\nconfigs:\n- config_name: long\n"
    card += "  data_files:\n  - {split: test, path: validation.parquet}\n"
    (tmp_path / "README.md").write_text(
        card + "- config_name: short\n  data_files: train.parquet\n---\n"
    )
    assert read(tmp_path, config="long", split="test", column="body") == read(TEXTS)
    assert read(tmp_path, config="short", column="body") == read(TEXTS[:1])
    with pytest.raises(DataError, match="Cannot read the data set"):
        read(tmp_path, config="long", split="nowhere")


@pytest.mark.parametrize(
    "row",
    [
        {"messages": CHAT},
        CHAT,
        {"Messages": json.dumps(CHAT)},
        {
            "messages": [
                {"role": m["role"].title(), "content": [{"type": "text", "text": m["content"]}]}
                for m in CHAT
            ]
        },
        {"conversations": [{"from": "Human", "value": "hi"}, {"from": "gpt", "value": "yo"}]},
        {"instruction": "hi", "input": "", "output": "yo"},
        {"prompt": "hi", "completion": "yo"},
    ],
)
def test_chats(row, read):
    (sequence,) = read([row])
    assert tiny.tokenizer().decode(sequence) == "<s><user>hi</s><assistant>yo</s>"


def test_tools_reach_the_template_as_a_server_gives_them(encoder, read):
    encoder.tokenizer.chat_template = (
        "{% for tool in tools %}[{{ tool.function.name }}]{% endfor %}"
        "{% for m in messages %}<{{ m.role }}>{{ m.content }}"
        "{% for call in m.tool_calls %}{{ call.function.name }}"
        "{{ call.function.arguments | tojson }}{% endfor %}{% endfor %}"
    )
    (sequence,) = read(FAILING / "tool-calls.jsonl", 200)
    assert tiny.tokenizer().decode(sequence) == (
        '<s>[TOOLDEF]<user>Q?<assistant>TOOLCALL{"a": 1}<tool>RESULT<assistant>ANSWER</s>'
    )


def test_tool_calls_are_written_out_without_a_template(encoder, read):
    encoder.tokenizer.chat_template = None
    (sequence,) = read(FAILING / "tool-calls.jsonl", 300)
    text = tiny.tokenizer().decode(sequence)
    assert "TOOLDEF" in text
    assert 'Assistant: {"name": "TOOLCALL", "arguments": {"a": 1}}\n\nTool: RESULT' in text


def test_a_run_names_what_it_leaves_out(llama, run):
    heard = Recorder()
    run(llama, algo="gptq", dataset=[{"messages": CHAT, "title": "T"}] * 3, listeners=[heard])
    assert heard.notices.count("In the given rows, the column 'title' is left out.") == 1


def test_half_an_emoji_can_be_tokenized(read):
    assert read(FAILING / "cut-emoji.jsonl") == read(["ok", "cut emoji "])


def test_a_long_row_is_tokenized_only_as_far_as_needed(encoder):
    words = [f"word{number % 97}x{number % 13}" for number in range(100_000)]
    text = " ".join(words)
    # With merges, a cut changes the tokens next to it.
    tokenizer = tiny.tokenizer().train_new_from_iterator([text[:20_000]], vocab_size=300)
    lengths = []

    class Measuring:
        bos_token_id = eos_token_id = None

        def __call__(self, piece, **options):
            lengths.append(len(piece))
            ids = tokenizer(piece, add_special_tokens=False).input_ids
            return SimpleNamespace(input_ids=[token % 256 for token in ids])

    encoder.tokenizer = Measuring()
    sequences = islice(encoder.sequences(DataSource([text]), 1000), 60)
    tokens = [token for batch in sequences for token in batch["input_ids"][0].tolist()]
    assert 1 << 16 < max(lengths) < len(text) / 3
    assert tokens == encoder.tokenizer(text).input_ids[:60_000]


def test_chats_without_a_template(own_llama, run):
    (own_llama / "chat_template.jinja").unlink()
    heard = Recorder()
    result = run(own_llama, algo="gptq", dataset=[CHAT], listeners=[heard])
    assert result.calibration_tokens == 2 + len("User: hi\n\nAssistant: yo")
    assert any("no chat template" in notice for notice in heard.notices)
    assert any("less than the 8 x 48" in notice for notice in heard.notices)


def test_token_ids_pass_untouched(read, tmp_path):
    ids = [[5, 6, 7, EOS], [9, 10, 11, 12]]
    (tmp_path / "a.csv").write_text(table([{"input_ids": row} for row in ids], ";"))
    (tmp_path / "a.jsonl").write_text(lines(ids))
    as_strings = [{"Input_IDs": [str(n) for n in row]} for row in ids]
    for source in (ids, as_strings, tmp_path / "a.csv", tmp_path / "a.jsonl"):
        assert read(source, 4) == ids


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.txt"])
def test_a_huge_file_is_read_only_as_far_as_needed(name, encoder, tmp_path):
    rows = ROWS * 3000
    text = {"a.json": json.dumps(rows), "a.csv": table(rows)}.get(name, lines(rows))
    (tmp_path / name).write_bytes(text.encode() + b"\xff not text")
    assert len(list(islice(encoder.sequences(DataSource(tmp_path / name), 32), 4))) == 4


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", b"", "no text"),
        ("a.jsonl", b'{"text": " "}\n', "no text"),
        ("a.jsonl", b'{"text": "a"}\n{"text": oops}\n{"text": "b"}\n', "line 2"),
        ("a.json", b'[{"text": "a"}', "not valid JSON"),
        ("a.jsonl", b'{"title": "a", "body": "b"}', "title, body; pass --dataset-column"),
        ("a.jsonl", b'{"text": "a", "Text": "b"}', "two columns"),
        ("a.jsonl", b'{"input_ids": [1, 99999]}', "outside the model's vocabulary"),
        ("a.jsonl", b'{"input_ids": [1, 2.5]}', "token ids"),
        ("a.jsonl", b'{"messages": [{"content": "a"}]}', "needs a role"),
        ("a.jsonl", b'{"text": "a", "image": "a.png"}', "takes none"),
        ("a.csv", b"id,text\n1,a,b\n", "line 2: 3 cells under 2 columns"),
        ("a.csv", b"id,body\n1,a\n", "no header"),
        ("a.csv", b"text\ncaf\xe9\x81\n", "save it as UTF-8"),
        ("a.parquet", b"nothing", "Parquet"),
        ("a.docx", b"a", "not a .txt"),
        ("absent.jsonl", None, "does not exist"),
    ],
)
def test_bad_data_is_an_error_before_any_work(name, content, cause, llama, run, tmp_path):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=cause):
        run(llama, tmp_path / "out", algo="gptq", dataset=tmp_path / name)
    assert not (tmp_path / "out").exists()


def test_the_built_in_corpus_keeps_its_held_out_rows_apart():
    seen, unseen = (list(read_rows(DataSource(held_out=part), None)) for part in (False, True))
    assert any(row.messages for row in seen) and any("def " in row.text for row in seen)
    assert unseen and not {repr(row) for row in seen} & {repr(row) for row in unseen}


def test_evaluation_skips_what_calibration_saw(llama, run, encoder):
    rows = tiny.token_rows(10)
    output = run(llama, algo="gptq", dataset=rows).output
    record = read_record(output)
    chosen = unseen_sequences(encoder, DataSource(rows), [record], 16, 48)
    assert [batch["input_ids"][0].tolist() for batch in chosen] == rows[8:].tolist()
    with pytest.raises(DataError, match="Calibration used all"):
        bitlathe.evaluate(output, dataset=rows[:8], seqlen=48)


def test_a_blend_is_spread_evenly_repeats_and_leaves_the_rest_unseen(llama, run, encoder):
    rows, heard = tiny.token_rows(10), Recorder()
    options = {"algo": "gptq", "dataset": rows, "nsamples": 8, "seqlen": 48}
    output = run(llama, blend=0.25, listeners=[heard], **options).output
    notices = " ".join(heard.notices)
    assert "6 sequences of the given rows, and 96 tokens in 2 sequences of the built-in" in notices
    general = [batch["input_ids"][0] for batch in islice(encoder.sequences(DataSource(), 48), 2)]
    by_hand = [*rows[:2], general[0], *rows[2:5], general[1], rows[5]]
    expected = files(run(llama, **options | {"dataset": by_hand}).output)["model.safetensors"]
    assert files(output)["model.safetensors"] == expected
    again = run(llama, recipe=output / "bitlathe.json", dataset=rows).output
    assert files(again)["model.safetensors"] == expected
    chosen = unseen_sequences(encoder, DataSource(rows), [read_record(output)], 16, 48)
    assert [batch["input_ids"][0].tolist() for batch in chosen] == rows[6:].tolist()


def test_the_users_data_is_blended_unless_a_recipe_names_it(own_llama, run):
    def blend(**options):
        return bitlathe.plan(own_llama, **options).recipe.blend

    rows = tiny.token_rows()
    assert (blend(dataset=rows), blend(dataset=rows, blend=0), blend()) == (0.25, None, None)
    assert blend(recipe=run(own_llama, algo="gptq").output, dataset=rows) is None
    for path in own_llama.glob("tokenizer*"):
        path.unlink()
    plan = bitlathe.plan(own_llama, dataset=rows)
    assert plan.recipe.blend is None and any("no tokenizer" in note for note in plan.notes)


def test_a_blend_makes_up_for_short_data(llama, run):
    run(llama, algo="gptq", dataset=tiny.token_rows(2), blend=0.25, listeners=[heard := Recorder()])
    assert "2 sequences of the given rows, and 288 tokens in 6 sequences" in " ".join(heard.notices)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"blend": 0.25}, "none is given"),
        ({"blend": 25, "dataset": ["text"]}, "less than 1"),
        ({"blend": 0.25, "algo": "rtn"}, "--blend"),
    ],
)
def test_a_blend_that_cannot_be_had_is_refused(options, words, llama):
    with pytest.raises(RecipeError, match=words):
        bitlathe.plan(llama, **options)
