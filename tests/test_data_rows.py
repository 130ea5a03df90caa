"""What the data plugin makes of each kind of row."""

import json
from importlib import import_module
from pathlib import Path

import numpy
import pandas
import pytest
import tiny
from PIL import Image

from bitlathe._data.chats import render_chat
from bitlathe.contracts import DataSource, Row
from bitlathe.errors import DataError
from bitlathe.manifest import Options
from bitlathe_data import MANIFEST

FAILING = Path(__file__).parent / "failing"


def open_rows(source, column=None, notices=None):
    module, name = MANIFEST.implementation.split(":")
    adapter = getattr(import_module(module), name)(Options())
    heard = [] if notices is None else notices
    return adapter.bitlathe_read_rows(DataSource(source, column=column), heard.append)


def read(source, column=None, notices=None):
    return list(open_rows(source, column, notices))


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


SYSTEM, QUESTION, ANSWER = turn("system", "SYSTEM"), turn("user", "Q?"), turn("assistant", "ANSWER")
CHAT = [QUESTION, ANSWER]
IN_CONTEXT = [turn("user", "Q?\n\nLONG CONTEXT"), ANSWER]
TOOL = {"type": "function", "function": {"name": "f"}}
CALL = {"type": "function", "function": {"name": "f", "arguments": {"a": 1}}}


@pytest.mark.parametrize(
    ("name", "messages"),
    [
        ("instruction-with-context.jsonl", IN_CONTEXT),
        ("prompt-and-completion-messages.jsonl", CHAT),
        ("question-answer.jsonl", CHAT),
        ("pandas-messages.csv", [QUESTION]),
        (
            "sharegpt-system.json",
            [SYSTEM, QUESTION, turn("assistant", "CALL"), turn("tool", "OBS"), ANSWER],
        ),
    ],
)
def test_all_of_a_chat_is_used(name, messages):
    assert read(FAILING / name) == [Row(messages=messages)]


KINDS = {
    "dolly": (
        {"instruction": "Q?", "context": "", "response": "ANSWER", "category": "qa"},
        CHAT,
        ["category"],
    ),
    "openorca": (
        {"id": "t0.1", "system_prompt": "SYSTEM", "question": "Q?", "response": "ANSWER"},
        [SYSTEM, *CHAT],
        ["id"],
    ),
    "math": ({"problem": "Q?", "solution": "ANSWER", "answer": "x", "level": 3}, CHAT, ["answer"]),
    "a numeric answer": ({"question": "Q?", "answer": 0}, [QUESTION, turn("assistant", "0")], []),
    "squad": (
        {
            "title": "T",
            "context": "LONG CONTEXT",
            "question": "Q?",
            "answers": {"text": ["ANSWER", "ANSWER"], "answer_start": [3, 3]},
        },
        IN_CONTEXT,
        ["title"],
    ),
    "input and output": ({"input": "Q?", "output": "ANSWER"}, CHAT, []),
    "dpo": ({"prompt": "Q?", "chosen": "ANSWER", "rejected": "no"}, CHAT, ["rejected"]),
    "dpo that repeats": ({"prompt": "Q?", "chosen": CHAT, "rejected": CHAT}, CHAT, ["rejected"]),
    "dpo with no prompt": ({"chosen": CHAT, "rejected": CHAT}, CHAT, ["rejected"]),
    "sharegpt dpo": (
        {
            "conversations": [{"from": "human", "value": "Q?"}],
            "chosen": {"from": "gpt", "value": "ANSWER"},
        },
        CHAT,
        [],
    ),
    "llama-factory": (
        {"instruction": "Q?", "output": "ANSWER", "system": "SYSTEM", "history": [["a", "b"]]},
        [SYSTEM, turn("user", "a"), turn("assistant", "b"), *CHAT],
        [],
    ),
    "nan": ({"instruction": "Q?", "input": float("nan"), "output": "ANSWER"}, CHAT, []),
    "two system prompts": (
        {"messages": [SYSTEM, *CHAT], "System": "other"},
        [SYSTEM, *CHAT],
        ["System"],
    ),
    "tools that are no functions": ({"messages": CHAT, "tools": "hammer"}, CHAT, ["tools"]),
}


@pytest.mark.parametrize("kind", KINDS)
def test_text_is_used_or_its_column_is_named_once(kind):
    row, messages, left_out = KINDS[kind]
    notices = []
    assert read([row, row], notices=notices) == [Row(messages=messages)] * 2
    assert notices == [f"In the given rows, the column {name!r} is left out." for name in left_out]


@pytest.mark.parametrize("ending", [".json", ".jsonl"])
@pytest.mark.parametrize("tags", [["news", "uk"], []])
def test_an_article_is_not_mistaken_for_its_tags(tags, ending, tmp_path):
    article = json.loads((FAILING / "article-with-tags.jsonl").read_text()) | {"tags": tags}
    path = tmp_path / f"a{ending}"
    path.write_text(json.dumps(article))
    with pytest.raises(DataError, match="title, body, tags; pass --dataset-column"):
        read(path)
    assert read(path, "body") == [Row(text="THE ARTICLE")]
    assert read(path, "tags") == [Row(text="\n\n".join(tags))]


@pytest.mark.parametrize(
    "call",
    [
        turn("assistant", None, tool_calls=[CALL]),
        turn("assistant", None, tool_calls=[{"name": "f", "arguments": '{"a": 1}'}]),
        turn("assistant", None, tool_calls=[{"name": "f", "arguments": json.dumps('{"a": 1}')}]),
        turn("assistant", None, tool_calls=json.dumps([CALL])),
        turn("assistant", None, function_call={"name": "f", "arguments": '{"a": 1}'}),
        {"from": "function_call", "value": json.dumps(CALL["function"])},
    ],
)
@pytest.mark.parametrize("tools", [[TOOL], json.dumps([TOOL["function"]])])
def test_tools_and_calls_take_one_form(call, tools):
    result = {"from": "observation", "value": {"b": True}}
    expected = [QUESTION, turn("assistant", "", tool_calls=[CALL]), turn("tool", '{"b": true}')]
    rows = read([{"messages": [QUESTION, call, result], "tools": tools}])
    assert rows == [Row(messages=expected, tools=[TOOL])]


def test_parquet_adds_no_null_arguments(tmp_path):
    other = {"type": "function", "function": {"name": "g", "arguments": {"b": 2}}}
    chats = [[QUESTION, turn("assistant", "", tool_calls=[call])] for call in (CALL, other)]
    pandas.DataFrame({"messages": chats}).to_parquet(tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == [Row(messages=chat) for chat in chats]


@pytest.mark.parametrize(
    "row",
    [
        json.loads((FAILING / "padded-ids.jsonl").read_text()),
        {"input_ids": [0, 0, 504, 505], "attention_mask": [0, 0, 1, 1], "labels": [-100] * 4},
        {"input_ids": [[504, 505, 2]], "attention_mask": [[True, True, False]]},
        {"input_ids": numpy.array([504, 505, 0]), "attention_mask": numpy.array([1, 1, 0])},
        {"input_ids": "[504 505\n   0]", "attention_mask": "array([1, 1, 0], dtype=int8)"},
        {"input_ids": "[np.int64(504), np.int64(505)]"},
        {"input_ids": [504, 505, 0, 0], "labels": [-100, 505, -100, -100]},
        {"input_ids": [0, 0, 504, 505], "labels": [-100, -100, -100, 505]},
    ],
)
def test_padding_is_dropped(row):
    assert read([row]) == [Row(token_ids=[504, 505])]


def test_numpy_reprs_of_chats_in_a_csv(tmp_path):
    chat = [turn("user", "it's } {nan} array(1)"), turn("assistant", "", tool_calls=[CALL])]
    pandas.DataFrame({"messages": [chat]}).to_parquet(tmp_path / "a.parquet")
    frame = pandas.read_parquet(tmp_path / "a.parquet")
    frame.to_csv(tmp_path / "a.csv")
    assert read(tmp_path / "a.csv") == read(frame) == [Row(messages=chat)]


def test_lone_surrogates_are_dropped_wherever_they_are():
    call = {"name": "f", "arguments": '{"a\\ud83d": 1}'}
    notices = []
    (row,) = read([[turn("assistant", "\ude00é\ud83d", tool_calls=[call])]], notices=notices)
    assert row.messages == [turn("assistant", "é", tool_calls=[CALL])]
    assert len(notices) == 1 and "surrogates" in notices[0]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"input_ids": [1, 2], "attention_mask": [1]}, "attention_mask"),
        ({"input_ids": str(numpy.arange(2000))}, "cut short"),
        ([turn("assistant", "", tool_calls=[{"name": "f", "arguments": "{"}])], "call to f"),
        ([1, "a question", "an answer"], 'orient="records"'),
    ],
)
def test_a_bad_row_is_named(row, cause):
    with pytest.raises(DataError, match=f"Row 2 of .*{cause}"):
        read(["fine", row])


def rendered(row, template=None):
    return render_chat(tiny.tokenizer(template), row)


@pytest.mark.parametrize("template", [None, tiny.TEMPLATE], ids=["as text", "template"])
def test_parts_that_hold_their_text_as_a_value_are_read(template):
    rows = read(FAILING / "parts-with-value.jsonl")
    text, left_out = rendered(rows[0], template)
    assert "Why does my bread come out flat?" in text and "and fell." in text
    assert len(rows) == 2 and not left_out


@pytest.mark.parametrize(
    "content",
    [
        [{"type": "text", "text": "AN"}, {"type": "output_text", "content": "SWER"}],
        [{"type": "text", "text": "", "value": "ANSWER"}],
        [{"type": "refusal", "refusal": "ANSWER"}],
        {"type": "text", "text": "ANSWER"},
    ],
)
def test_a_parts_text_is_found_under_any_usual_key(content):
    (row,) = read([{"messages": [QUESTION, turn("assistant", content)]}])
    assert rendered(row) == ("User: Q?\n\nAssistant: ANSWER", [])


@pytest.mark.parametrize(
    "parts",
    [
        [
            {"type": "reasoning", "value": "HMM"},
            {"type": "tool_call", "value": '{"name": "f", "arguments": {"a": 1}}'},
        ],
        [
            {"type": "thinking", "thinking": "HMM"},
            {"type": "tool_use", "name": "f", "input": {"a": 1}},
        ],
    ],
)
def test_parts_of_reasoning_and_calls_go_where_templates_look_for_them(parts):
    (row,) = read([{"messages": [turn("assistant", parts)]}])
    assert row.messages == [turn("assistant", [], reasoning_content="HMM", tool_calls=[CALL])]
    assert rendered(row) == ('Assistant: HMM\n{"name": "f", "arguments": {"a": 1}}', [])


@pytest.mark.parametrize(
    "part",
    [
        {"type": "image_url", "value": "cat.png"},
        {"type": "image_url", "image_url": {"url": "cat.png"}},
        {"image": "cat.png"},
    ],
)
def test_a_parts_image_is_found_under_any_usual_key(part):
    (row,) = read([{"messages": [turn("user", [part])]}])
    assert (row.messages, row.images) == ([turn("user", [{"type": "image"}])], [Path("cat.png")])


FORGETS = "{% for m in messages %}{{ m.content.split('</think>')[-1] }}{% endfor %}"


@pytest.mark.parametrize(
    ("answer", "template", "left_out"),
    [
        (turn("assistant", "A", reasoning_content="HMM"), tiny.TEMPLATE, "'reasoning_content'"),
        (turn("assistant", "A", value="MORE"), None, "'value'"),
        (turn("assistant", [{"type": "text", "body": "MORE"}]), None, "'body'"),
        (turn("assistant", [{"text": "A", "notes": [{"by": "ME"}]}]), tiny.TEMPLATE, "'notes'"),
        (turn("assistant", "<think>HMM</think>The answer, which is long."), FORGETS, "reasoning"),
    ],
)
def test_what_a_chat_loses_is_named(answer, template, left_out):
    (row,) = read([{"messages": [QUESTION, answer]}])
    (named,) = rendered(row, template)[1]
    assert left_out in named


def test_a_tools_records_are_no_parts():
    records = [{"type": "city", "text": "Oslo"}]
    (row,) = read([{"messages": [turn("tool", records)]}])
    assert json.loads(row.messages[0]["content"]) == records


@pytest.mark.parametrize(
    "cell", [b"RIFF", {"bytes": b"RIFF"}, numpy.array(["word"]), Image.Image()]
)
def test_a_column_of_any_kind_is_named_when_left_out(cell):
    read([{"text": "TEXT", "extra": cell, "scores": numpy.ones(2)}], notices=(notices := []))
    assert len(notices) == 1 and "'extra' is left out" in notices[0]


@pytest.mark.parametrize("role", [" User ", "user:", "USER.", "\uff55\uff53\uff45\uff52", "Human"])
def test_the_spelling_of_a_role_does_not_matter(role):
    assert read([{"messages": [turn(role, "Q?")]}]) == [Row(messages=[QUESTION])]


def test_an_unusual_role_is_kept_and_named():
    (row,) = read([{"messages": [turn("usr", "Q?")]}], notices=(notices := []))
    assert row.messages == [turn("usr", "Q?")] and "unusual role 'usr'" in notices[0]


def test_accents_are_composed_and_stray_spaces_dropped(tmp_path):
    code = "    if x:\n        y()\n"
    rows = read([{"text": " cafe\u0301 "}, {"text": code}])
    assert [row.text for row in rows] == ["caf\u00e9", code]
    (table := tmp_path / "typed.csv").write_text('id, prompt, answer\n1, "Q, or not?", ANSWER \n')
    assert read(table) == [Row(messages=[turn("user", "Q, or not?"), ANSWER])]


def test_a_tools_keys_come_in_a_servers_order_and_an_unusual_one_is_named():
    tool = {"function": {"note": "N", "description": "D", "name": "f"}, "type": "function"}
    (row,) = read([{"messages": CHAT, "tools": [tool]}], notices=(notices := []))
    assert list(row.tools[0]) == ["type", "function"]
    assert list(row.tools[0]["function"]) == ["name", "description", "note"]
    assert len(notices) == 1 and "unusual key 'note'" in notices[0]
