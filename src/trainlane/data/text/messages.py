"""Reads messages and tools, in OpenAI's, ShareGPT's and TRL's spellings, into the form that transformers documents.

A message then has a `role` and a `content` of text. An assistant's may have `reasoning_content`, `tool_calls` with
their arguments as an object, and `"weight": 0`. Other fields stay as they are, for the template.
"""

import json
from collections import deque
from typing import Any

from trainlane.data.text.fields import Fields, is_blank, truth

Message = dict[str, Any]

REASONING = ("reasoning_content", "reasoning", "thinking")

_ROLES = {
    "system": "system", "developer": "developer", "user": "user", "human": "user", "prompter": "user",
    "assistant": "assistant", "gpt": "assistant", "model": "assistant", "bot": "assistant",
    "function_call": "assistant", "tool_call": "assistant",
    "tool": "tool", "observation": "tool", "function": "tool", "ipython": "tool",
    "function_response": "tool", "tool_response": "tool", "environment": "environment",
}  # fmt: skip
_CALLING_ROLES = ("function_call", "tool_call")  # ShareGPT's, whose text is the call
_CONTENT = {"content", "value", "tool_calls", "function_call", "function_calls", "refusal"}
_ARGUMENTS = ("arguments", "parameters", "args", "input")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_PARTS = (*_TEXT_PARTS, "image", "image_url", "input_image", "audio", "video")
_WEIGHTS = ("weight", "train", "training", "trainable", "loss", "loss_mask", "loss_weight")


def read(fields: Fields, name: str, items: list[Any]) -> list[Message]:
    messages: list[Message] = []
    for item in map(_from_responses, items):
        message, last = _message(fields, name, item), messages[-1] if messages else {}
        # Where each call is a message of its own, they and the text before them are one turn.
        is_same_turn = last.get("role") == "assistant" and last.get("weight") == message.get("weight")
        if is_same_turn and _role(item) in _CALLING_ROLES and "reasoning_content" not in message:
            last.setdefault("tool_calls", []).extend(message.get("tool_calls", ()))
        else:
            messages.append(message)
    _link_calls(messages)
    return messages


def _from_responses(item: Any) -> Any:
    """The items of OpenAI's Responses API that are no messages."""
    kind = item.get("type") if isinstance(item, dict) else None
    if kind == "function_call":
        call = {"id": item.get("call_id"), "name": item.get("name"), "arguments": item.get("arguments")}
        return {"role": kind, "content": call}
    if kind == "function_call_output":
        return {"role": "tool", "tool_call_id": item.get("call_id"), "content": item.get("output")}
    return item


def _role(item: dict[str, Any]) -> str:
    return str(item.get("from") or item.get("role") or "").strip().lower()


def _is_data(content: Any) -> bool:
    """A tool's result may be any JSON, and not only text or its parts."""
    if isinstance(content, list):
        return not (content and all(isinstance(part, dict) and part.get("type") in _PARTS for part in content))
    return isinstance(content, dict | bool)


def _message(fields: Fields, name: str, item: Any) -> Message:
    if not isinstance(item, dict) or not item.keys() & _CONTENT:
        raise fields.refuse(name, f"should hold messages with role and content (or from and value): {item!s:.60}")
    message = {key: value for key, value in item.items() if value is not None}  # tables fill gaps with nulls
    given = _role(message)
    message.pop("from", None)
    if given not in _ROLES:
        problem = f"has the role '{given}'" if given else "has a message without a role"
        raise fields.refuse(name, f"{problem}. Use system, user, assistant or tool")
    message["role"], content = _ROLES[given], message["content"] if "content" in message else message.pop("value", None)
    if given in _CALLING_ROLES:
        if isinstance(content, str):  # LLaMA-Factory allows reasoning before it, and tags around it
            if content.lstrip().startswith("<think>"):
                reasoning, _, content = content.lstrip().removeprefix("<think>").partition("</think>")
                message["thinking"] = reasoning.strip()
            content = content.strip().removeprefix("<tool_call>").removesuffix("</tool_call>")
        message["function_call"], content = content, ""
    elif message["role"] == "tool" and _is_data(content):
        content = as_json(content)
    elif isinstance(content, list):
        content = _joined(fields, name, content, message)
    message["content"] = fields.text(name, content)
    if len(message) > 2:
        _read_the_rest(fields, name, message)
    return message


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _joined(fields: Fields, name: str, parts: list[Any], message: Message) -> str:
    """The text of a content's parts. Their reasoning goes into the message."""
    text = ""
    for part in parts:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind not in _TEXT_PARTS and kind not in REASONING:
            fix = "Write calls as tool_calls, and results as tool messages" if "tool" in str(kind) else "Remove it"
            raise fields.refuse(name, f"has a message with a part that is not text ({kind or part!s:.40}). {fix}")
        piece = next((part[key] for key in ("text", "value", "content", kind) if isinstance(part.get(key), str)), None)
        if piece is None:
            raise fields.refuse(name, f"has a message whose {kind} part has no 'text': {part!s:.60}")
        if kind in REASONING:
            message["thinking"] = message.get("thinking", "") + piece
        else:
            text += piece
    return text


def _read_the_rest(fields: Fields, name: str, message: Message) -> None:
    given = [fields.parsed(name, message.pop(key, None), list, dict) for key in ("tool_calls", "function_call")]
    calls = [call for value in given for call in (value if isinstance(value, list) else filter(None, [value]))]
    thoughts = {fields.text(name, message.pop(key, None)) for key in REASONING} - {""}
    if message["role"] != "assistant":
        if calls or thoughts:
            raise fields.refuse(
                name, f"has a {message['role']} message with calls or reasoning. Make it the assistant's"
            )
        return
    if len(thoughts) > 1:
        raise fields.refuse(name, f"has a message with different texts under {', '.join(REASONING)}. Keep one")
    if thoughts:
        message["reasoning_content"] = thoughts.pop()
    if calls:
        message["tool_calls"] = [_call(fields, name, call) for call in calls]
    message["content"] += fields.text(name, message.pop("refusal", None))
    if not _is_trained(fields, name, message):
        message["weight"] = 0


def _is_trained(fields: Fields, name: str, message: Message) -> bool:
    if not is_blank(message.get("train_detail")):
        raise fields.refuse(name, "has train_detail, but an answer is trained whole or not at all. Remove it")
    weights = {key: message.pop(key) for key in _WEIGHTS if key in message}
    for key, value in weights.items():
        if truth(value) is None:
            raise fields.refuse(
                name,
                f"has a message whose {key} is {value!s:.40}, but an answer is trained whole or not at all. "
                "Make it 0 or 1, and repeat a row to stress it",
            )
    return all(map(truth, weights.values()))


def _call(fields: Fields, name: str, call: Any) -> dict[str, Any]:
    function = call.get("function") or call if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
        raise fields.refuse(name, f"has a tool call without a function's name: {call!s:.60}")
    given = next((part[key] for part in (function, call) for key in _ARGUMENTS if part.get(key) is not None), None)
    if given is None and any(isinstance(value, dict) and value for value in function.values()):
        raise fields.refuse(name, f"has a tool call whose arguments are not under 'arguments': {call!s:.60}")
    outer = {key: call[key] for key in (["id"] if function is call else call) if call.get(key) is not None}
    return outer | {
        "type": "function",
        "function": {"name": function["name"], "arguments": fields.parsed(f"{name}: arguments", given, dict)},
    }


def _link_calls(messages: list[Message]) -> None:
    """Give calls and their results the ids that some templates need. Mistral's wants nine letters or digits."""
    waiting: deque[str] = deque()
    for number, message in enumerate(messages):
        if "tool_calls" in message:
            calls = enumerate(message["tool_calls"])
            waiting = deque(call.setdefault("id", f"c{number:05}{place:03}") for place, call in calls)
        elif waiting and message["role"] == "tool":
            message.setdefault("tool_call_id", waiting.popleft())


def tools(fields: Fields) -> list[Any]:
    """Bare functions are wrapped, as a server is sent them."""
    found = []
    for name in fields.filled(("tools", "functions")):
        for given in fields.items(name):
            tool = fields.parsed(name, given, dict)
            is_bare = "name" in tool and "function" not in tool
            function = {"parameters" if key == "input_schema" else key: tool[key] for key in tool if key != "type"}
            found.append({"type": "function", "function": function} if is_bare else tool)
    return found
