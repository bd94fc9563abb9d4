"""What all our components share."""

from collections.abc import Callable
from typing import Any

from kfp import dsl, kubernetes

from trainlane.workspace.layout import DEFAULT_IMAGE, DEFAULT_VOLUME, MOUNT


def component(function: Callable[..., Any]) -> Any:
    """A component that installs nothing when it starts, and that signals reach."""
    made = dsl.component(function, base_image=DEFAULT_IMAGE, install_kfp_package=False, artifact_previews=False)
    # KFP runs Python under a shell that would swallow SIGTERM, and leave the step's job running.
    # Without -P the working directory, which is the PVC, would come first on the import path.
    command = made.component_spec.implementation.container.command
    python = "_KFP_RUNTIME=true python3"
    command[:] = [part.replace(python, f"exec env {python} -P") for part in command]
    return made


def use_workspace(task: Any, image: Any, volume: Any = DEFAULT_VOLUME) -> Any:
    """Give a task of ours the Trainlane image and the workspace's PVC. Either may be a pipeline parameter."""
    task.set_caching_options(False)  # KFP's cache cannot see what the volume holds; ours can
    task.set_container_image(image)
    # A pod that requests nothing stands still on a busy machine, and a step that does so loses its lease.
    task.set_cpu_request("250m").set_memory_request("250M")
    return kubernetes.mount_pvc(task, volume, MOUNT)
