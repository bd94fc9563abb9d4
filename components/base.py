"""The decorator that all our components use."""

from collections.abc import Callable
from typing import Any

from kfp import dsl

from trainlane.workspace.layout import DEFAULT_IMAGE


def component(function: Callable[..., Any]) -> Any:
    """A component that installs nothing when it starts, and that signals reach."""
    made = dsl.component(function, base_image=DEFAULT_IMAGE, install_kfp_package=False, artifact_previews=False)
    # KFP runs Python under a shell that would swallow SIGTERM, and leave the step's job running.
    # Without -P the working directory, which is the PVC, would come first on the import path.
    command = made.component_spec.implementation.container.command
    python = "_KFP_RUNTIME=true python3"
    command[:] = [part.replace(python, f"exec env {python} -P") for part in command]
    return made
