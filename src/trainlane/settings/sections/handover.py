"""Where a run and its model go besides the workspace: other formats, a tracker and registries."""

import warnings
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator

from trainlane.settings.fields import Section, parse_list, setting


def _is_http(url: str) -> str:
    if url and not url.startswith(("http://", "https://")):
        raise ValueError("should start with http:// or https://")
    return url.rstrip("/")


Url = Annotated[str, AfterValidator(_is_http)]


class Export(Section):
    formats: Annotated[list[Literal["onnx"]], BeforeValidator(parse_list)] = setting(
        [], "Further formats for the model: [`onnx`](serving.md#onnx). It needs the extra of that name."
    )


with warnings.catch_warnings(action="ignore"):  # pydantic warns that `register` hides a method of its metaclass

    class Mlflow(Section):
        uri: Url = setting("", "The [tracking server](tracking.md). Unset: `MLFLOW_TRACKING_URI`.")
        experiment: str = setting("", "It is created if it is missing. Unset: `trainlane`.")
        register: bool = setting(False, "Register each published version in MLflow's model registry.")
        secret: str = setting("", "Kubernetes: a secret with `MLFLOW_TRACKING_TOKEN`, or MLflow's other variables.")


class Registry(Section):
    url: Url = setting("", "Kubeflow's [Model Registry](tracking.md#registries), for each published version.")
