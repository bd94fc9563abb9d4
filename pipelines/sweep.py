"""An example of a pipeline of your own: prepare once, train with several settings, and publish the best.

`python -m trainlane.pipelines.sweep FILE` compiles it.
"""

import sys
from pathlib import Path

from kfp import dsl

from trainlane.components.standalone import prepare, publish, train, use_workspace
from trainlane.pipelines.train import write

TRIALS = ["train.learning_rate=0.001", "train.learning_rate=0.003", "train.learning_rate=0.01"]


@dsl.pipeline(name="trainlane-sweep")  # type: ignore[untyped-decorator]
def sweep(
    image: str,
    recipe: str = "quickstart",
    overrides: str = "gate.metric=accuracy",
    trials: list[str] = TRIALS,
    volume: str = "trainlane",
) -> str:
    """Prepare data once, train on it with each trial's settings, and publish the best model.

    Args:
        image: The Trainlane image.
        recipe: A shipped recipe's name, the path of a YAML file in the workspace, or YAML text.
        overrides: Settings for all trials, as key=value. gate.metric says which is best.
        trials: Each trial's own settings, likewise.
        volume: The PVC that holds the workspace.
    """
    prepared = use_workspace(prepare(recipe=recipe, overrides=overrides), image, volume)
    with dsl.ParallelFor(trials, parallelism=2) as trial:
        trained = use_workspace(train(dataset=prepared.outputs["dataset"], overrides=trial), image, volume)
    published = use_workspace(publish(models=dsl.Collected(trained.outputs["model"])), image, volume)
    return published.output  # type: ignore[no-any-return]


if __name__ == "__main__":
    write(Path(sys.argv[1]), sweep)
