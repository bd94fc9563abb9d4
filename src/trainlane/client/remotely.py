"""Calls a function of the client in a pod, where its workspace is pvc://CLAIM."""

import contextlib
import functools
import inspect
import os
import re
import typing
from collections.abc import Callable, Iterator
from typing import Any, ParamSpec, TypeVar, cast

from pydantic import TypeAdapter
from pydantic_core import to_jsonable_python

from trainlane.client.display import shown_on_stderr
from trainlane.client.request import override_items
from trainlane.errors import Interrupted, TrainlaneError, from_exit_code
from trainlane.remote import address, pod
from trainlane.remote.channel import PROTOCOL, Channel
from trainlane.workspace.layout import MOUNT

Arguments = ParamSpec("Arguments")
Answer = TypeVar("Answer")

# They go over the connection, and into no manifest.
_CREDENTIALS = {
    "verify": "TRAINLANE_ENDPOINT_TOKEN",
    "rollback": "TRAINLANE_REGISTRY_TOKEN|MLFLOW_TRACKING_(TOKEN|USERNAME|PASSWORD)",
}


@contextlib.contextmanager
def connected(claim: str) -> Iterator[Channel]:
    """Errors name paths as the user does."""
    try:
        with shown_on_stderr(), pod.connected(claim) as channel:
            yield channel
    except Interrupted:
        raise
    except TrainlaneError as error:
        raise from_exit_code(error.exit_code, re.sub(rf"(?<![\w./]){MOUNT}\b", f"pvc://{claim}", str(error))) from None


def _replies(
    function: Callable[..., Any], where: address.Address, arguments: dict[str, Any]
) -> Iterator[dict[str, Any]]:
    wanted = _CREDENTIALS.get(function.__name__, "")
    variables = {name: value for name, value in os.environ.items() if re.fullmatch(wanted, name)}
    if "overrides" in arguments:
        arguments["overrides"] = override_items(arguments["overrides"])
    with connected(where.claim) as channel:
        channel.send(
            protocol=PROTOCOL,
            function=f"{function.__module__}:{function.__name__}",
            arguments=to_jsonable_python(arguments | {"workspace": where.in_pod}),
            variables=variables | {address.VARIABLE: str(where)},
        )
        while "item" in (reply := channel.receive()):
            yield reply
    yield reply


def also_on_pvc(function: Callable[Arguments, Answer]) -> Callable[Arguments, Answer]:
    """The image may be of another release, so the function's module, name and arguments have to stay."""

    @functools.wraps(function)
    def call(*positional: Arguments.args, **named: Arguments.kwargs) -> Answer:
        if (where := address.parse(str(named.get("workspace", "")))) is None:
            return function(*positional, **named)
        replies = _replies(function, where, inspect.signature(function).bind(*positional, **named).arguments)
        if inspect.isgeneratorfunction(function):
            return cast(Answer, (reply["item"] for reply in replies if "item" in reply))
        (reply,) = replies
        return cast(Answer, TypeAdapter(typing.get_type_hints(function)["return"]).validate_python(reply["answer"]))

    return call
