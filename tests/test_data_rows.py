"""What the data plugin makes of each kind of row."""

import json
from importlib import import_module
from pathlib import Path

import numpy
import pandas
import pytest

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
