"""The vendors' chat templates that trl installs, against an oracle that knows only `apply_chat_template`.

A sample runs by default. `make test-sweeps` runs all, and prints the totals.
"""

import datetime
import importlib.metadata
import json
import os
import re
from collections import Counter
from unittest import mock

import pytest

from tests.support.text import byte_tokenizer, prepared, turns
from trainlane.errors import InputError

FOLDER = importlib.metadata.distribution("trl").locate_file("trl/chat_templates")
ALL = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))
SAMPLE = ["deepseekv3", "gemma4_v10", "glm4_7", "gptoss", "llama3_2", "qwen3_6", "smolvlm"]

# The tokens at which each family stops, after an answer and after a call. The first name that fits counts.
STOPS = {
    "cohere": ["<|END_OF_TURN_TOKEN|>"],
    "deepseek": ["<｜end▁of▁sentence｜>"],  # noqa: RUF001
    "gemma4_v2|gemma4_v6": ["<turn|>"],
    "gemma4|diffusion_gemma": ["<turn|>", "<|tool_response>"],
    "gemma": ["<end_of_turn>"],
    "glm": ["<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "idefics|smolvlm": ["<end_of_utterance>"],
    "inkling": ["<|content_model_end_sampling|>"],
    "laguna": ["</assistant>"],
    "llama": ["<|eot_id|>"],
    "llava|mistral|olmo": ["</s>"],
    "muse": ["<|eot|>"],
    "phi3|phi4_mini": ["<|end|>"],
    "": ["<|im_end|>"],
}
TAKES_PARTS = "idefics|llava|smolvlm$"
TAKES_ARGUMENTS_AS_TEXT = "deepseekv3"
TOKENS = r"<[|｜][^<>\s'\"+]+>|<[a-z_]+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]|</?assistant>"  # noqa: RUF001
WORDS = re.compile(r"[A-Z]+_\d")


def user(number):
    return {"role": "user", "content": f"QUESTION_{number} please"}


def answer(number, **more):
    return {"role": "assistant", "content": f"ANSWER_{number} it is", **more}


def thought(number):
    return answer(number, reasoning_content=f"THOUGHT_{number} first")


def inline(number):
    return answer(number, content=f"<think>\nTHOUGHT_{number} first\n</think>\n\nANSWER_{number} it is")


def calls(*numbers):
    made = [
        {"id": f"call0000{n}", "type": "function", "function": {"name": "find", "arguments": {"key": f"VALUE_{n}"}}}
        for n in numbers
    ]
    results = [{"role": "tool", "tool_call_id": f"call0000{n}", "content": f"RESULT_{n}"} for n in numbers]
    return [{"role": "assistant", "content": "", "tool_calls": made}, *results]


SYSTEM = {"role": "system", "content": "RULE_0 holds"}
PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "Which."}}, "required": ["key"]}
TOOLS = [{"type": "function", "function": {"name": "find", "description": "Looks up.", "parameters": PARAMETERS}}]
CONVERSATIONS = {
    "one turn": {"messages": [user(1), answer(1)]},
    "several turns": {"messages": [user(1), answer(1), user(2), answer(2), user(3), answer(3)]},
    "many turns": {"messages": [message for n in range(10) for message in (user(n), answer(n))]},
    "system prompt": {"messages": [SYSTEM, user(1), answer(1), user(2), answer(2)]},
    "reasoning": {
        "messages": [user(1), thought(1), user(2), thought(2)],
        "chat_template_kwargs": {"enable_thinking": True},
    },
    "reasoning, no argument": {"messages": [user(1), thought(1), user(2), answer(2)]},
    "reasoning in the text": {"messages": [user(1), inline(1), user(2), inline(2)]},
    "tool call": {"messages": [user(1), *calls(1), answer(1), user(2), *calls(2), answer(2)], "tools": TOOLS},
    "parallel calls": {"messages": [user(1), *calls(1, 2), answer(1)], "tools": TOOLS},
}


class Oracle:
    def __init__(self, name, tokenizer, row):
        self.name, self.tokenizer, self.messages = name, tokenizer, row["messages"]
        self.options = {"tools": row.get("tools"), **row.get("chat_template_kwargs", {})}
        self.answers = [number for number, message in enumerate(self.messages) if message["role"] == "assistant"]
        self.stops = next(stops for family, stops in STOPS.items() if re.match(family, name))

    def render(self, count, prompt, *, parsed=False):
        """With `parsed`, reasoning is in its field, as a server's parser hands it back."""
        messages = json.loads(json.dumps(self.messages[:count]))
        for message in messages:
            if parsed and (found := re.fullmatch(r"<think>\n(.*)\n</think>\n\n(.*)", message["content"])):
                message["reasoning_content"], message["content"] = found.groups()
            if "reasoning_content" in message:
                message["reasoning"] = message["thinking"] = message["reasoning_content"]
            if re.match(TAKES_PARTS, self.name):
                message["content"] = [{"type": "text", "text": message["content"]}]
            for call in message.get("tool_calls", []) if re.match(TAKES_ARGUMENTS_AS_TEXT, self.name) else []:
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
        with mock.patch("transformers.utils.chat_template_utils.datetime", now=lambda: datetime.datetime(2024, 7, 26)):
            return self.tokenizer.apply_chat_template(
                messages, add_generation_prompt=prompt, tokenize=False, **self.options
            )

    def words(self, number):
        message = self.messages[number]
        return WORDS.findall(str([message.get(key) for key in ("reasoning_content", "content", "tool_calls")]))

    def turn(self, number):
        """The prompt, and the conversation through the answer."""
        parsed = "</think>" in self.messages[number]["content"] and self.render(2, False).count("</think>") > 1
        return self.render(number, True, parsed=parsed), self.render(number + 1, False, parsed=parsed)

    def forces_a_refusal(self):
        try:
            rendered = [self.turn(number) for number in self.answers]
        except Exception:
            return True
        for number, (prompt, through) in zip(self.answers, rendered, strict=True):
            words = self.words(number)
            is_thinking = any(word.startswith("THOUGHT") for word in words)
            if prompt.rstrip().endswith("<think>"):
                words = [word for word in words if not word.startswith("THOUGHT")]
            if any(word not in through for word in words + self.words(number - 1)):
                return True
            if is_thinking and prompt.rstrip().endswith(("</think>", "<channel|>")) and not through.startswith(prompt):
                return True
        return self.messages[0] == SYSTEM and "RULE_0" not in rendered[0][0]

    def check(self, documents):
        found = {tuple(before): target for document in documents for before, target in turns(document)}
        assert len(found) == len(self.answers) == sum(len(list(turns(document))) for document in documents)
        wholes = []
        for number in self.answers:
            prompt, through = self.turn(number)
            ids = self.tokenizer.encode(prompt, add_special_tokens=False)
            assert tuple(ids) in found, f"no answer follows {prompt!r}"
            wholes.append(ids + found[tuple(ids)])
            target = self.tokenizer.decode(found[tuple(ids)])
            stop = self.stops[-1 if "tool_calls" in self.messages[number] else 0]
            assert found[tuple(ids)][-1] == self.tokenizer.convert_tokens_to_ids(stop), target
            assert target.count(stop) == 1 and WORDS.findall(target) == self.words(number), target
            assert all(word in prompt for word in self.words(number - 1))
            assert self.messages[0] != SYSTEM or "RULE_0" in prompt
            own = (prompt + target).rpartition("QUESTION")[2]
            assert own.rfind("<think>") <= own.rfind("</think>"), "the answer is inside the reasoning"
            if through.startswith(prompt) and all(word in through for word in self.words(number)):
                assert (through[len(prompt) :] + stop).startswith(target)
            else:  # from its last words on, at least, it is the template's
                assert target[target.index(self.words(number)[-1]) :] in through + stop
        apart = [one for one in wholes if not any(other[: len(one)] == one != other for other in wholes)]
        assert len(documents) == len(apart)


@pytest.fixture(scope="module")
def totals(request):
    counts = {kind: Counter() for kind in CONVERSATIONS}
    yield counts
    with request.config.pluginmanager.getplugin("capturemanager").global_and_fixture_disabled():
        for kind, count in counts.items() if os.environ.get("TRAINLANE_SWEEP") == "all" else ():
            print(f"\n{kind}: {count['right']} right, {count['refused']} refused", end="")


@pytest.mark.parametrize("name", ALL if os.environ.get("TRAINLANE_SWEEP") == "all" else SAMPLE)
def test_each_turn_is_trained_as_in_service_unless_the_template_forbids_it(tmp_path, totals, name):
    template = (FOLDER / f"{name}.jinja").read_text()
    stops = next(stops for family, stops in STOPS.items() if re.match(family, name))
    special = sorted({*re.findall(TOKENS, template), *stops})
    tokenizer = byte_tokenizer(tmp_path, special, ["<think>", "</think>", "<tool_call>", "</tool_call>"], template)
    for kind, row in CONVERSATIONS.items():
        oracle = Oracle(name, tokenizer, row)
        try:
            _, documents = prepared(tmp_path / kind, tmp_path, [row])
        except InputError as error:
            assert oracle.forces_a_refusal(), f"{kind}: {error}"
            assert re.search(r"train.jsonl, line 1.*chat template.*data\.chat_template", str(error))
            totals[kind]["refused"] += 1
        else:
            try:
                oracle.check(documents)
            except AssertionError as error:
                raise AssertionError(f"{kind}: {error}") from error
            totals[kind]["right"] += 1
