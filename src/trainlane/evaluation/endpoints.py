"""Model servers as `verify` asks them: by the Open Inference Protocol, or by OpenAI's API."""

import os
import re
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from trainlane import console, rest
from trainlane.errors import InputError, TrainlaneError

TOKEN_VARIABLE = "TRAINLANE_ENDPOINT_TOKEN"

_TIMEOUT = 300  # a server that has scaled to zero loads its model first


@dataclass(frozen=True)
class Verification:
    """Whether a server answers as the model does.

    `cause` is `same` or `rounding` where it does. Otherwise it is `model`, `preprocessing`, `tokenizer`, `template`
    or `stop`. `agreement` is the share of the samples with the model's own class, or its own text.
    """

    passed: bool
    cause: Literal["same", "rounding", "model", "preprocessing", "tokenizer", "template", "stop"]
    message: str
    samples: int
    agreement: float


def _service(url: str) -> rest.Service:
    return rest.Service(url, os.environ.get(TOKEN_VARIABLE, ""), TOKEN_VARIABLE, _TIMEOUT)


def _chosen(offered: list[str], name: str, usual: str) -> str:
    if name or usual in offered or not offered:
        return name or usual
    if len(offered) > 1:
        raise InputError(f"The server has several models: {console.some(offered)}. Choose one with --name.")
    return offered[0]


class OpenInference:
    def __init__(self, url: str, name: str, usual_name: str, usual_input: str) -> None:
        parts = re.fullmatch(r"(.*?)(?:/v2(?:/models(?:/(.+?))?)?(?:/infer)?)?/*", url)
        assert parts
        self._service, name = _service(parts[1]), name or parts[2]
        with rest.understood(url, "an Open Inference server"):
            listed = {} if name else self._service.find("/v2/models") or {}  # only KServe's own server has a list
            self._path = f"/v2/models/{_chosen(listed.get('models', []), name, usual_name)}"
            described = self._service.find(self._path)
            if described is None:
                raise InputError(
                    f"{parts[1]} has no {self._path}. Check that it speaks the Open Inference Protocol, "
                    "and give the model's name there with --name."
                )
            self._input = (described.get("inputs") or [{"name": usual_input, "datatype": "FP32"}])[0]
            if self._input["datatype"] != "FP32":
                raise InputError(f"The served model takes {self._input['datatype']}, and the ONNX export takes FP32.")

    def takes(self, shape: tuple[int, ...]) -> bool:
        theirs = self._input.get("shape") or shape
        return len(theirs) == len(shape) and all(size in (-1, ours) for size, ours in zip(theirs, shape, strict=True))

    @property
    def shape(self) -> list[int]:
        return list(self._input.get("shape") or [])

    def infer(self, image: NDArray[np.float32]) -> NDArray[np.float64]:
        tensor = {"name": self._input["name"], "datatype": "FP32", "shape": [1, *image.shape]}
        body = {"id": "verify", "inputs": [tensor | {"data": image.ravel().tolist()}]}  # KServe's reply needs an id
        reply = self._service.call("POST", f"{self._path}/infer", body)
        with rest.understood(self._service.url, "an Open Inference server with numbers for each class"):
            return np.array(reply["outputs"][0]["data"], np.float64).ravel()


@dataclass(frozen=True)
class Completion:
    text: str | None  # None where the server has taken it apart, into reasoning or tool calls
    has_stopped: bool
    prompt_tokens: int | None


class OpenAi:
    def __init__(self, url: str, name: str, usual_name: str) -> None:
        root = re.sub(r"(/v1(/models|(/chat)?/completions)?)?/*$", "", url, count=1)
        self._service = _service(root)
        with rest.understood(url, "an OpenAI-compatible server"):
            listed = [] if name else (self._service.find("/v1/models") or {}).get("data") or []
            adapters = [item for item in listed if item.get("parent")]  # vLLM lists their base too
            self._name = _chosen([item["id"] for item in adapters or listed], name, usual_name)

    def complete(self, asked: dict[str, Any], max_tokens: int) -> Completion | None:
        """`asked` has a `prompt` or `messages`. None where the server has no route for that."""
        path = "/v1/chat/completions" if "messages" in asked else "/v1/completions"
        try:
            body = {"model": self._name, "temperature": 0, "max_tokens": max_tokens, **asked}
            reply = self._service.call("POST", path, body)
        except rest.Refused as refusal:
            if refusal.status in (404, 405, 501) and self._name not in refusal.reason:
                return None
            hint = ["Give the model's name there with --name."] if "model" in refusal.reason else []
            raise TrainlaneError(*refusal.args, *hint) from None
        with rest.understood(self._service.url, "an OpenAI-compatible server"):
            choice = reply["choices"][0]
            message = choice.get("message") or {"content": choice["text"]}
            is_split = any(map(message.get, ("reasoning_content", "reasoning", "tool_calls")))
            text = None if is_split else str(message.get("content") or "")
            return Completion(
                text, choice.get("finish_reason") == "stop", (reply.get("usage") or {}).get("prompt_tokens")
            )
