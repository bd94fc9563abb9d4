"""What a row says reaches the tokens, in any of the usual spellings, or the row is refused."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.text import CHATML, assistant, byte_tokenizer, chatml, marked, prepared, shown, user
from tests.support.tiny_models import write_rows
from trainlane.errors import InputError

CALLS = "{% for c in m.tool_calls %}{{ c.function.name }} {{ c.function.arguments | tojson }}{% endfor %}"
WITH_TOOLS = "{% for t in tools or [] %}{{ t.function.name }}?{% endfor %}" + chatml("{{ m.content }}" + CALLS)
TOOL = {"name": "open", "description": "Opens.", "parameters": {"type": "object", "properties": {}}}
CALL, CALL_AS_TEXT = {"name": "open", "arguments": {"n": 7}}, {"name": "open", "arguments": '{"n": 7}'}
RESULT = {"role": "tool", "content": "ok"}
EXCHANGE = [user("a"), assistant("b")]


def calling(function):
    return assistant(None, tool_calls=[{"id": "c1", "type": "function", "function": function}])


@pytest.mark.parametrize(
    ("messages", "row"),
    [
        ([calling(CALL), RESULT], {"tools": [{"type": "function", "function": TOOL}]}),
        ([calling(CALL_AS_TEXT), RESULT], {"tools": json.dumps([{"type": "function", "function": TOOL}])}),
        ([assistant(None, function_call=CALL_AS_TEXT), RESULT | {"role": "function"}], {"functions": [TOOL]}),
        ([assistant("", tool_calls=json.dumps([CALL])), RESULT], {"tools": [json.dumps(TOOL)]}),
        (
            [{"from": "function_call", "value": json.dumps(CALL)}, {"from": "observation", "value": "ok"}],
            {"tools": json.dumps([TOOL])},
        ),
        (
            [
                {"type": "function_call", "call_id": "c1", **CALL_AS_TEXT},
                {"type": "function_call_output", "call_id": "c1", "output": "ok"},
            ],
            {"tools": [{"type": "function", **TOOL}]},
        ),
    ],
    ids=["trl", "openai", "openai's first", "cells", "sharegpt", "responses"],
)
def test_a_call_is_the_same_in_each_spelling(tmp_path, messages, row):
    assert shown(tmp_path, [user("a"), *messages, assistant("b")], WITH_TOOLS, row) == [
        'open?<|in|>user\na<|out|><|in|>assistant\n[open {"n": 7}<|out|>]'
        "<|in|>tool\nok<|out|><|in|>assistant\n[b<|out|>]"
    ]


def test_parquet_gives_no_call_the_arguments_of_another(tmp_path):
    tokenizer = byte_tokenizer(tmp_path, ["<|in|>", "<|out|>"], template=WITH_TOOLS)
    rows = [{"messages": [user("a"), calling({"name": "f", "arguments": {key: 1}})]} for key in "xy"]
    (tmp_path / "source").mkdir()
    for split in ("train", "test"):
        pq.write_table(pa.Table.from_pylist(rows), tmp_path / f"source/{split}.parquet")
    answers = {marked(tokenizer, document).rpartition("\n")[2] for document in prepared(tmp_path, tmp_path)[1]}
    assert answers == {'[f {"x": 1}<|out|>]', '[f {"y": 1}<|out|>]'}


ONLY = chatml("{{ m.content }}").replace("m in messages", "m in messages if m.role in ['user', 'assistant']")


@pytest.mark.parametrize(
    ("messages", "row", "template", "problem"),
    [
        ([user("a"), calling(CALL)], {}, CHATML, r"message 2 \(assistant\): .* leaves out its tool calls. Choose"),
        ([user("a"), calling(CALL) | {"content": "I open it"}], {}, CHATML, "leaves out its tool calls"),
        (
            [user("a"), assistant("", tool_calls=[CALL, CALL])],
            {},
            WITH_TOOLS.replace("m.tool_calls", "(m.tool_calls or [])[:1]"),
            "leaves out its tool calls",
        ),
        ([user("a"), assistant(None, function_calls="open(n=7)")], {}, CHATML, "leaves out its tool calls"),
        ([user("a"), assistant("b", reasoning_content="why")], {}, CHATML, "leaves out its reasoning. Remove"),
        ([{"role": "system", "content": "a"}, *EXCHANGE], {}, ONLY, r"message 1 \(system\): .* Put it into the first"),
        ([{"role": "developer", "content": "a"}, *EXCHANGE], {}, ONLY, r"message 1 \(developer\): .* leaves out"),
        ([user("a"), RESULT, assistant("b")], {}, ONLY, r"message 2 \(tool\): .* leaves out its text"),
        (EXCHANGE, {"documents": [{"text": "policy"}]}, CHATML, "leaves out the row's documents"),
    ],
)
def test_what_the_template_would_drop_is_refused(tmp_path, messages, row, template, problem):
    with pytest.raises(InputError, match=f"train.jsonl, line 1.*{problem}") as caught:
        shown(tmp_path, messages, template, row)
    assert "chat template" in str(caught.value) and "data.chat_template" in str(caught.value)


def test_a_developers_message_is_the_system_prompt_unless_the_template_knows_the_role(tmp_path):
    messages = [{"role": "developer", "content": "rule"}, *EXCHANGE]
    assert shown(tmp_path, messages, CHATML)[0].startswith("<|in|>system\nrule")
    assert shown(tmp_path, messages, "{# developer #}" + CHATML)[0].startswith("<|in|>developer\nrule")


@pytest.mark.parametrize("off", [{"weight": 0}, {"weight": "0"}, {"weight": 0.0}, {"train": False}, {"loss": "false"}])
def test_an_answer_that_is_switched_off_is_only_context(tmp_path, off):
    (text,) = shown(tmp_path, [user("a"), assistant("b", **off), user("c"), assistant("d", weight=1)], CHATML)
    assert text.count("[") == 1 and text.endswith("b<|out|><|in|>user\nc<|out|><|in|>assistant\n[d<|out|>]")


@pytest.mark.parametrize("key", ["text", "value"])
def test_a_contents_parts_are_joined(tmp_path, key):
    parts = [{"type": "text", key: "a"}, {"type": "text", key: "b"}]
    assert shown(tmp_path, [user(parts), assistant(parts)], CHATML) == [
        "<|in|>user\nab<|out|><|in|>assistant\n[ab<|out|>]"
    ]


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({"messages": [user("a"), assistant("b", weight=0.5)]}, "whose weight is 0.5.* 0 or 1"),
        ({"messages": [user("a"), assistant("b", weight=2)]}, "whose weight is 2"),
        ({"messages": EXCHANGE, "weight": 0}, "'weight' is 0, but all rows"),
        ({"messages": [user([{"type": "text", "words": "a"}]), assistant("b")]}, "text part has no 'text'"),
        ({"messages": [user([{"type": "image_url"}]), assistant("b")]}, r"not text \(image_url\)"),
        ({"messages": EXCHANGE, "images": ["cat.png"]}, "'images' is not text"),
        ({"messages": EXCHANGE, "chosen": EXCHANGE, "rejected": EXCHANGE}, "preference data"),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, "preference data.* data.response_field=chosen"),
        ({"prompt": "a", "completion": "b", "label": False}, "marks the answer as a bad one"),
        ({"prompt": "a", "completion": "b", "label": 0}, "marks the answer as a bad one"),
        ({"chosen": EXCHANGE, "rejected": EXCHANGE}, "alone, set data.response_field=chosen"),
        ({"chosen": "a b", "rejected": "a c"}, "alone, set data.text_field=chosen"),
        ({"prompt": EXCHANGE, "completion": [assistant("c")]}, "ends with the start of the answer"),
        ({"prompt": EXCHANGE[:1], "completion": EXCHANGE[1:], "context": "c"}, "'context' has no place"),
        ({"messages": [user("a"), calling({"name": "f", "kwargs": {"n": 1}})]}, "not under 'arguments'"),
        ({"messages": EXCHANGE, "system": "one", "system_prompt": "two"}, "differs from the row's other system"),
    ],
)
def test_a_row_that_means_more_than_fine_tuning_can_learn_is_refused(tmp_path, row, problem):
    with pytest.raises(InputError, match=f"train.jsonl, line 1: .*{problem}"):
        prepared(tmp_path, tmp_path, [row])


def test_the_fix_that_the_refusal_of_preferences_gives_trains_on_the_chosen_answer(tmp_path):
    tokenizer = byte_tokenizer(tmp_path, ["<|in|>", "<|out|>"], template=CHATML)
    earlier = [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}, {"from": "human", "value": "c"}]
    row = {"conversations": earlier, "chosen": {"from": "gpt", "value": "d"}, "rejected": {"from": "gpt", "value": "e"}}
    with pytest.raises(InputError, match=r"data.prompt_field=conversations and data.response_field=chosen"):
        prepared(tmp_path, tmp_path, [row])
    _, (document,) = prepared(tmp_path, tmp_path, [row], prompt_field="conversations", response_field="chosen")
    assert marked(tokenizer, document).endswith("\nb<|out|><|in|>user\nc<|out|><|in|>assistant\n[d<|out|>]")


def test_alpacas_system_prompt_history_and_input_are_all_there(tmp_path):
    tokenizer = byte_tokenizer(tmp_path, ["<|in|>", "<|out|>"], template=CHATML)
    row = {"system": "rule", "history": [["a", "b"]], "instruction": "c", "input": "d", "output": "e"}
    assert marked(tokenizer, prepared(tmp_path, tmp_path, [row])[1][0]) == (
        "<|in|>system\nrule<|out|><|in|>user\na<|out|><|in|>assistant\n[b<|out|>]"
        "<|in|>user\nc\n\nd<|out|><|in|>assistant\n[e<|out|>]"
    )


def test_tools_arguments_and_fields_that_the_template_does_not_read_get_a_warning(tmp_path):
    byte_tokenizer(tmp_path, ["<|in|>", "<|out|>"], template=CHATML)
    row = {"messages": [user("a", name="ops"), assistant("b")], "tools": [TOOL], "chat_template_kwargs": {"mood": 1}}
    warnings = " ".join(prepared(tmp_path, tmp_path, [row])[0].warnings)
    assert all(part in warnings for part in ("not write the rows' tools", "argument mood", "field name"))


def test_evaluation_rows_that_occur_in_training_get_a_warning(tmp_path):
    byte_tokenizer(tmp_path)
    write_rows(tmp_path / "source/trainset.jsonl", [{"prompt": text, "response": "x"} for text in "abc"])
    write_rows(tmp_path / "source/testset.jsonl", [{"prompt": text, "response": "x"} for text in "bcde"])
    (warning,) = prepared(tmp_path, tmp_path)[0].warnings
    assert warning.startswith("the training rows include 2 of 4 evaluation rows")


def test_calls_that_are_messages_of_their_own_are_one_turn_with_the_text_before_them(tmp_path):
    call = {"role": "tool_call", "content": f"<tool_call>{json.dumps(CALL)}</tool_call>"}
    (text,) = shown(tmp_path, [user("a"), assistant("b "), call, call], WITH_TOOLS)
    assert text.endswith('assistant\n[b open {"n": 7}open {"n": 7}<|out|>]')


@pytest.mark.parametrize(
    ("result", "expected"), [([], "[]"), ([{"id": 1}], '[{"id": 1}]'), ("<tool_response>\nok\n</tool_response>", "ok")]
)
def test_a_result_may_be_any_json_and_gets_its_tags_once(tmp_path, result, expected):
    messages = [user("a"), calling(CALL), RESULT | {"content": result}, assistant("b")]
    assert f"tool\n{expected}<|out|>" in shown(tmp_path, messages, "{# <tool_response> #}" + WITH_TOOLS)[0]


def test_a_tools_input_schema_is_its_parameters(tmp_path):
    row = {"tools": [{"name": "f", "input_schema": {"type": "object"}}]}
    assert shown(tmp_path, EXCHANGE, "{{ tools[0].function.parameters.type }}" + CHATML, row)[0].startswith("object")


def test_a_broken_character_in_a_call_is_refused(tmp_path):
    with pytest.raises(InputError, match="line 1 holds half of a Unicode surrogate pair"):
        shown(tmp_path, [user("a"), calling({"name": "f", "arguments": '{"x": "\\ud83d"}'})], WITH_TOOLS)


RULE = {"role": "system", "content": "rule"}


@pytest.mark.parametrize(
    ("row", "data"),
    [
        ({"prompt": [RULE], "completion": EXCHANGE}, {}),
        ({"prompt": "a", "completion": [RULE, *EXCHANGE]}, {}),
        ({"prompt": json.dumps([RULE, user("a")]), "completion": json.dumps([assistant("b")])}, {}),
        ({"conversations": {"from": ["system", "prompter", "gpt"], "value": ["rule", "a", "b"]}}, {}),
        ({"chosen": [RULE, *EXCHANGE], "rejected": EXCHANGE}, {"response_field": "chosen"}),
    ],
)
def test_a_conversation_may_be_divided_among_fields_in_any_way(tmp_path, row, data):
    tokenizer = byte_tokenizer(tmp_path, ["<|in|>", "<|out|>"], template=CHATML)
    _, (document,) = prepared(tmp_path, tmp_path, [row], **data)
    assert marked(tokenizer, document) == "<|in|>system\nrule<|out|><|in|>user\na<|out|><|in|>assistant\n[b<|out|>]"
