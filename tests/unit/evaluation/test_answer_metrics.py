"""The metrics of generated answers."""

import importlib.util
import re
from pathlib import Path

import pytest

from trainlane.errors import InputError
from trainlane.evaluation import answers, tool_calls
from trainlane.settings import load

CALL = '{"name": "get", "arguments": {"city": "Oslo", "days": 3}}'
OTHER = '{"name": "put", "arguments": {}}'


@pytest.mark.parametrize(
    ("metric", "output", "reference", "score"),
    [
        ("exact_match", " Paris\n", "Paris", 1),
        ("exact_match", "paris", "Paris", 0),
        ("exact_match", "", "Paris", 0),
        ("exact_match", "<think>Lyon?</think>\nParis", "<think>\n\n</think>\n\nParis", 1),
        ("last_number", "It costs $1,234.50.", "#### 1234.5", 1),
        ("last_number", "So 72.", "48/2 = <<48/2=24>>24\n#### 72", 1),
        ("last_number", "72, not 71", "#### 72", 0),
        ("last_number", "3", "#### -3", 0),
        ("last_number", "a loss of -$3", "\u22123", 1),
        ("last_number", "pages 10-12", "12", 1),
        ("last_number", "1,2,3", "3", 1),
        ("last_number", "1,2345", "2345", 1),
        ("last_number", "1/2", "3/2", 0),
        ("last_number", "1/2", ".5", 1),
        ("last_number", "well...5", "5", 1),
        ("last_number", "1e3", "1,000", 1),
        ("last_number", "9007199254740993", "9007199254740992", 0),
        pytest.param("last_number", "9" * 5000, "9", 0, id="endless digits"),
        ("last_number", "<think>It may be 72", "72", 0),
        ("last_number", "no idea", "0", 0),
        ("last_number", "7", "no number", None),
        ("json_match", '{"b": [1.0, null], "a": "x"}', '{"a":"x","b":[1,null]}', 1),
        ("json_match", 'Here:\n```json\n{"a": "```"}\n```\nDone.', '```\n{"a": "```"}\n```', 1),
        ("json_match", "```true```", "true", 1),
        ("json_match", '{"a": true}', '{"a": 1}', 0),
        ("json_match", "[1, 2]", "[2, 1]", 0),
        ("json_match", "{}", "[]", 0),
        ("json_match", "{}", "{ }", 1),
        ("json_match", "oops", "null", 0),
        ("json_match", '{"a": 1', '{"a": 1}', 0),
        pytest.param("json_match", "[" * 5000, "[]", 0, id="endless brackets"),
        ("json_match", "words", "words", None),
        ("tool_call_match", '{"name": "get", "parameters": {"days": 3, "city": "Oslo"}}', CALL, 1),
        ("tool_call_match", '{"function": {"name": "put", "arguments": "{}"}, "id": "7"}', OTHER, 1),
        ("tool_call_match", f"[TOOL_CALLS] [{OTHER}, {CALL}]", f"<tool_call>{CALL}</tool_call>{OTHER}", 1),
        ("tool_call_match", "<\uff5ctool\u2581sep\uff5c>put\n```json\n{}\n```", OTHER, 1),
        ("tool_call_match", '<function=get>{"days": 3, "city": "Oslo"}</function>', CALL, 1),
        ("tool_call_match", CALL + CALL, CALL, 0),
        ("tool_call_match", CALL.replace("3", '"3"'), CALL, 0),
        ("tool_call_match", CALL.replace("get", "got"), CALL, 0),
        ("tool_call_match", CALL[:-1], CALL, 0),
        ("tool_call_match", CALL, "It is sunny.", 0),
        ("tool_call_match", '{"name": "Ada"}', "It is sunny.", 1),
    ],
)
def test_scores(metric, output, reference, score):
    assert answers.BUILT_IN[metric](output, reference) == score


TEMPLATES = "deepseekv4_1_flash gemma4 glm4moe gptoss lfm2_2_5 llama3_1 mistral_large_4 qwen2_5 qwen3_coder_v2"


@pytest.mark.parametrize("name", TEMPLATES.split())
def test_calls_are_read_as_published_templates_write_them(name):
    from transformers.utils.chat_template_utils import render_jinja_template

    source = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates") / f"{name}.jinja"
    arguments = {"city": "Oslo, N: {x}", "days": 3, "more": {"name": "a", "args": [1, True]}}
    call = {"type": "function", "id": "abcdefghi", "function": {"name": "get", "arguments": arguments}}
    chat = [{"role": "user", "content": "ASKED"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
    (text,), _ = render_jinja_template([chat], chat_template=source.read_text(), bos_token="", eos_token="")
    assert tool_calls.read(text.partition("ASKED")[2]) == [("get", arguments)]


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("import absent_library", "cannot be loaded on this node (ModuleNotFoundError"),
        ("def judge(output): ...", "should take (output, reference)"),
        (
            "def judge(output, reference): return 1 / 0",
            "raised ZeroDivisionError: division by zero, for the output 'a'",
        ),
        ("def judge(output, reference): return '1'", "gave '1' for the output 'a' and the reference 'b'"),
        ("def judge(output, reference): return float('nan')", "gave nan"),
    ],
)
def test_a_faulty_function_is_named(tmp_path, monkeypatch, source, said):
    (tmp_path / f"{tmp_path.name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(InputError, match=re.escape(said)):
        answers.scorers([f"{tmp_path.name}:judge"], None)["judge"]("a", "b", "c")


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        (["eval.metrics=exact"], "should be one of exact_match"),
        (["eval.metrics=mine:loss"], "already has a 'loss'"),
        (["eval.metrics=exact_match mine:exact_match"], "already has a 'exact_match'"),
        (["eval.metrics=exact_match", "train.script=train.py"], "without train.script"),
        (["eval.lm_eval=piqa", "task=mine:Task", "data.kind=text"], "apply to task=causal-lm"),
        (["eval.metrics=exact_match", "train.code=."], "train.code applies"),
    ],
)
def test_settings_that_are_refused(overrides, said):
    with pytest.raises(InputError, match=said):
        load("lora", overrides)


def test_a_function_is_better_when_lower_by_its_name_or_by_the_gate():
    given = ["eval.metrics=mine:overlap mine:word_error mine:distance", "gate.metric=distance", "gate.better=lower"]
    assert list(load("lora", given).metrics.values())[:3] == ["higher", "lower", "lower"]
