"""Data files, as people and their programs save them."""

import bz2
import gzip
import json
import lzma
import tracemalloc
from itertools import islice

import pandas
import pyarrow
import pytest
from test_data_rows import CHAT, FAILING, open_rows, read, turn

from bitlathe.contracts import Row
from bitlathe.errors import DataError

LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"
ORIENTS = ["records", "split", "index", "columns", "values", "table"]


@pytest.fixture
def save(tmp_path):
    def saved(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return saved


def texts(source, **options):
    return [row.text for row in read(source, **options)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_short_files_keep_their_characters(encoding, save):
    for text in ("a", "é", "café", "€5\n", "“Hi”", "£", "Größe\n", "\x1b[31mé\x1b[0m\n"):
        assert texts(save("a.txt", text.encode(encoding))) == [text]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_needs_no_byte_order_mark(encoding, save):
    assert texts(save("a.csv", "id,text\n1,a café\n".encode(encoding))) == ["a café"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("character", ["é", "語", "😀"])
def test_no_sample_ends_inside_a_character(character, encoding, save):
    for shift in range(4):
        text = "a" * shift + character * 40_000
        assert texts(save("a.txt", text.encode(encoding))) == [text]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("offset", [65_530, 65_529, 300_000])
def test_the_first_accent_may_come_late(offset, encoding, save):
    text, notices = "a" * offset + "é — “so”", []
    path = save("a.csv", f"text\n{text}\n".encode(encoding))
    assert texts(path, notices=notices) == [text]
    assert any("Windows-1252" in notice for notice in notices) == (encoding == "cp1252")


def test_a_text_is_cut_at_the_line_after_each_65536_characters(save):
    rows = read(save("a.md", ("é" * 99 + "\r\n") * 1500))
    assert [len(row.text) for row in rows] == [65_600, 65_600, 18_800]
    assert all(row.continues for row in rows)


@pytest.mark.parametrize(
    ("ending", "compress"),
    [
        ("", bytes),
        (".gz", gzip.compress),
        (".bz2", bz2.compress),
        (".xz", lzma.compress),
        (".zst", lambda content: pyarrow.compress(content, "zstd", asbytes=True)),
    ],
)
def test_compressed_files(ending, compress, save):
    line = '{"text": "é"}\n'
    files = {"a.jsonl": line, "a.ndjson": line, "a.csv": "text\né\n", "a.txt": "é", "a.md": "é"}
    for name, content in files.items():
        assert texts(save(name + ending, compress(content.encode()))) == ["é"]


@pytest.mark.parametrize("orient", ORIENTS)
@pytest.mark.parametrize("count", [2, 9000], ids=["small", "streamed"])
def test_every_orient_of_pandas(orient, count, save):
    expected = [f"row {number} " + "x" * 150 for number in range(count)]
    frame = pandas.DataFrame({"id": range(count), "text": expected, "score": float("nan")})
    notices = []
    assert texts(save("a.json", frame.to_json(orient=orient)), notices=notices) == expected
    assert not notices


@pytest.mark.parametrize("orient", ["index", "columns"])
def test_a_pandas_index_of_names(orient, save):
    frame = pandas.DataFrame({"prompt": ["Q?"], "completion": ["ANSWER"]}, index=["first"])
    assert read(save("a.json", frame.to_json(orient=orient))) == [Row(messages=CHAT)]


def test_columns_as_objects_or_lists(save):
    assert texts(FAILING / "pandas-columns.json") == ["a", "b"]
    assert texts(save("a.json", '{"id": [1, 2], "text": ["a", "b"]}')) == ["a", "b"]
    assert texts(save("a.json", '{"id": [1, 2], "body": ["a", "b"]}'), column="body") == ["a", "b"]


@pytest.mark.parametrize("count", [2, 1200], ids=["small", "streamed"])
def test_what_lies_beside_a_list_of_rows_is_named(count, save):
    rows, notices = [{"text": "x" * 1000}] * count, []
    path = save("a.json", json.dumps({"about": "words", "train": rows, "test": rows}))
    assert len(read(path, notices=notices)) == count
    assert [notice.split("'")[1] for notice in notices] == ["about", "test"]


@pytest.mark.parametrize("layout", ["wrapped", "records", "split", "index", "table"])
def test_a_large_json_file_is_streamed(layout, save):
    frame = pandas.DataFrame({"text": ["x" * 10_000] * 2000})
    wrapped = json.dumps({"data": frame.to_dict("records")})
    path = save("a.json", wrapped if layout == "wrapped" else frame.to_json(orient=layout))
    tracemalloc.start()
    rows = list(islice(open_rows(path), 8))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert rows == [Row(text="x" * 10_000)] * 8
    assert peak < path.stat().st_size / 3


def test_one_long_line_does_not_pile_up_in_memory(save):
    path = save("a.json", json.dumps(["x" * 10_000] * 1000))
    tracemalloc.start()
    count = sum(1 for _ in open_rows(path))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 1000
    assert peak < path.stat().st_size / 5


@pytest.mark.parametrize("ending", [".json", ".jsonl"])
def test_long_rows(ending, save):
    chat = [turn("user", "é" * 300_000), turn("assistant", "b")]
    for row in (chat, {"messages": chat, "tags": ["a"]}):
        path = save(f"a{ending}", f"{json.dumps(row)}\n" * 2)
        assert read(path) == [Row(messages=chat)] * 2


def test_half_an_emoji_leaves_its_neighbours_alone(save):
    path = save("a.jsonl", r'{"text": "\ude00a\ud83d\u00e9\ud83d\ude00"}')
    assert texts(path) == ["aé😀"]


def test_nan_is_refused_with_advice_that_works(save):
    with pytest.raises(DataError, match=r"line 1: .*no NaN.*write null"):
        read(FAILING / "nan-input.jsonl")
    mended = (FAILING / "nan-input.jsonl").read_text().replace("NaN", "null")
    assert read(save("a.jsonl", mended)) == [Row(messages=CHAT)]
    assert read(save("a.csv", "instruction,input,output\nQ?,nan,ANSWER\n")) == [Row(messages=CHAT)]


def test_a_title_is_not_taken_for_the_header(save):
    assert texts(FAILING / "title-like-a-header.csv") == ["the real text"]
    assert texts(save("a.csv", "Question\nid,text\n1,a\n")) == ["a"]
    assert texts(save("a.csv", "text,kind\nsome words,text\nhi,prompt\n")) == ["some words", "hi"]


def test_quotes_in_a_tsv(save):
    assert texts(FAILING / "quoted-speech.tsv") == ['"Hello there," she said.']
    for rest in (["b"], ['"b" c', '"d"'], ["b"] * 2000):
        cells = ['"an open quote', *rest]
        path = save("a.tsv", "id\ttext\n" + "".join(f"1\t{cell}\n" for cell in cells))
        assert texts(path) == cells
    assert texts(save("a.tsv", 'id\ttext\n1\t"if a:\n\tb"\n')) == ["if a:\n\tb"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        *((name, LFS_POINTER, "git lfs pull") for name in ("a.txt", "a.parquet", "a.jsonl.gz")),
        ("a.tsv", 'id\ttext\n1\t"a\n2\tb"\n', "line 2: a quote opens here"),
        ("a.csv", 'id,text\n1,"a\n2,b\n', "line 2: a quoted cell does not end"),
        ("a.csv", "Export,text,final\nid,product,text\n1,a,b\n", "lines 1 and 2 both look like"),
        ("a.csv", "text,text\na,b\n", "two columns are named text"),
        ("a.json", '{"text": ["a"], "id": [1, 2]}', "differ in length"),
        ("a.json", '[{"text": "a",}]', "line 1: .*a comma too many"),
        ("a.json", '```json\n["a"]\n```\n', "line 3: .*Markdown fence"),
        ("a.json", "[" * 5000, "nested too deeply"),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}', mtime=0)[:-9], "ended before"),
        ("a.txt", "é".encode() * 50_000 + b"\xe9 ", "save it as UTF-8"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_refusal_names_its_cause(name, content, cause, save):
    with pytest.raises(DataError, match=cause):
        read(save(name, content))
