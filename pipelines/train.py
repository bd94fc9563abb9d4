"""The pipeline. `make pipeline` compiles it to train.yaml, which is what runs, here and on a cluster."""

import functools
import inspect
import re
from pathlib import Path
from typing import Any

from kfp import compiler, dsl, kubernetes

from trainlane.components import download, evaluate, plan, promote, shard, train
from trainlane.components.base import use_workspace
from trainlane.settings.sections.cluster import Cluster
from trainlane.workspace.layout import DEFAULT_IMAGE, DEFAULT_VOLUME


def _place(task: Any, cluster: Cluster) -> None:
    for label, value in cluster.node_selector.items():
        kubernetes.add_node_selector(task, label, value)
    for toleration in cluster.tolerations:
        kubernetes.add_toleration(task, **{key: toleration.get(key) for key in ("key", "operator", "value", "effect")})


def build(
    default_recipe: str = "quickstart",
    fixed_image: str = "",
    fixed_volume: str = "",
    default_name: str = "",
    beside: Cluster | None = None,
) -> Any:
    """An image or a volume that is fixed here is no parameter, as older servers cannot take them as such.

    With `beside`, the steps run on a machine that suits those nodes.
    """

    def pipeline(
        recipe: str = default_recipe,
        overrides: str = "",
        name: str = default_name,
        image: str = fixed_image or DEFAULT_IMAGE,
        volume: str = fixed_volume or DEFAULT_VOLUME,
        dataset: str = "",
        model: str = "",
        nodes: int = 0,
        procs_per_node: int = 0,
        accelerator: str = "",
        epochs: int = 0,
        batch_size: int = 0,
        learning_rate: float = 0.0,
    ) -> None:
        """Download data, shard it once, train on several nodes, evaluate, and publish what passes the gate.

        Args:
            recipe: A shipped recipe's name, the path of a YAML file in the workspace, or YAML text.
            overrides: Settings as key=value, separated by spaces or lines. They outrank all other fields.
            name: The run's folder. The same name again continues that run. Empty, or ending in *, it is new each time.
            image: The Trainlane image for the steps and the training nodes.
            volume: The PVC that holds the workspace. More than one node needs ReadWriteMany.
            dataset: A URL, or a path in the workspace. Empty keeps the recipe's.
            model: The model's name. Empty keeps the recipe's.
            nodes: The number of nodes. 0 keeps the recipe's.
            procs_per_node: Processes on each node, one for each GPU. 0 keeps the recipe's.
            accelerator: cpu, nvidia or amd. Empty keeps the recipe's.
            epochs: Passes over the training data. 0 keeps the recipe's.
            batch_size: Samples that one process handles at a time. 0 keeps the recipe's.
            learning_rate: The peak learning rate. 0 keeps the recipe's.
        """
        planned = plan.plan(
            recipe=recipe,
            overrides=overrides,
            name=name,
            dataset=dataset,
            model=model,
            nodes=nodes,
            procs_per_node=procs_per_node,
            accelerator=accelerator,
            epochs=epochs,
            batch_size=batch_size,
            learning_rate=learning_rate,
        )
        ticket = planned.output
        downloaded = download.download(ticket=ticket)
        sharded = shard.shard(ticket=ticket, downloads=downloaded.output)
        data = sharded.outputs["dataset"]
        trained = train.train(ticket=ticket, downloads=downloaded.output, dataset=data)
        evaluated = evaluate.evaluate(ticket=ticket, dataset=data, model=trained.outputs["model"])
        promoted = promote.promote(ticket=ticket, dataset=data, model=trained.outputs["model"]).after(evaluated)
        for task in (planned, downloaded, sharded, trained, evaluated, promoted):
            use_workspace(task, image, volume)
            if beside:
                _place(task, beside)

    signature = inspect.signature(pipeline)
    fixed = {name: value for name, value in (("image", fixed_image), ("volume", fixed_volume)) if value}
    kept = [parameter for parameter in signature.parameters.values() if parameter.name not in fixed]

    @functools.wraps(pipeline)
    def offered(*arguments: Any) -> None:
        pipeline(**{parameter.name: value for parameter, value in zip(kept, arguments, strict=True)})

    offered.__signature__ = signature.replace(parameters=kept)  # type: ignore[attr-defined]
    return dsl.pipeline(offered, name="trainlane")


pipeline = build()


def _drop_repeated_fields(definition: Any) -> None:
    """The SDK gives some values in an old field and a new one. All servers read the old; old ones refuse the new."""
    for executor in definition.pipeline_spec.deployment_spec["executors"].values():
        resources = executor["container"]["resources"]
        for key in {"resourceCpuRequest", "resourceMemoryRequest"}.intersection(resources):
            del resources[key]
    for platform in definition.platform_spec.platforms.values():
        for executor in platform.deployment_spec.executors.values():
            for mount in executor["pvcMount"]:
                if "constant" in mount and "pvcNameParameter" in mount:
                    del mount["pvcNameParameter"]


def write(path: Path, definition: Any = pipeline) -> None:
    _drop_repeated_fields(definition)
    compiler.Compiler().compile(definition, str(path))
    # The compiler repeats each default in a comment, and breaks the file with one of several lines.
    header, start, rest = path.read_text(encoding="utf-8").partition("\ncomponents:\n")
    path.write_text(re.sub(r"(?m)^(?!#)", "# ", header) + start + rest, encoding="utf-8")


if __name__ == "__main__":
    write(Path(__file__).with_suffix(".yaml"))
