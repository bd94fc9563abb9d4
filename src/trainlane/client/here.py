"""What runs on this machine."""

from pathlib import Path

from filelock import Timeout

from trainlane import console
from trainlane.client.display import shown_on_stderr
from trainlane.client.driver import drive
from trainlane.client.reattach import run_for
from trainlane.client.request import Overrides, Recipe, in_workspace, require_torch, settings_of
from trainlane.data.sources import credentials
from trainlane.errors import InputError
from trainlane.settings import Settings
from trainlane.settings.load import as_parameter, find_recipe
from trainlane.stages import download, gate, plan, shard
from trainlane.stages.locate import locate
from trainlane.stages.step import already_running
from trainlane.workspace import Workspace
from trainlane.workspace.files import lock, remove
from trainlane.workspace.layout import VARIABLE
from trainlane.workspace.records import Result


def _resolve(recipe: Recipe, overrides: Overrides, space: Workspace) -> tuple[Settings, Path | None, dict[str, str]]:
    """The settings, the recipe's file, and the variables that carry what was secret in them."""
    folders = [Path.cwd(), space.root]
    file = find_recipe(str(recipe), folders)
    settings, variables = credentials.separate(settings_of(recipe, overrides, folders))
    settings = locate(settings, space, [Path.cwd(), *([file.parent] if file else []), space.root])
    return gate.settled(settings, file), file, variables


@in_workspace()
def run(recipe: Recipe, overrides: Overrides = (), *, workspace: str | Path = "workspace", name: str = "") -> Result:
    """Run the whole pipeline from this machine.

    Args:
        recipe: A shipped recipe's name, a YAML file, or YAML text.
        overrides: Settings that outrank the recipe's: a mapping such as `{"train.epochs": 3}`, or `key=value` items.
        workspace: The folder for downloads, datasets, runs and published models.
        name: The run's name. The same name again continues that run, and an empty one makes a new run.

    Returns:
        What the run's `result.json` holds.

    Raises:
        InputError: A setting or an input is wrong.
        Rejected: The gate refused the model.
        TrainlaneError: The run failed, or was stopped.
    """
    space = Workspace.at(workspace)
    settings, file, variables = _resolve(recipe, overrides, space)
    require_torch(settings)
    folder = run_for(space, settings, name, file)
    is_new = not folder.path.exists()
    guard = lock(folder.pipeline_lock)
    try:
        guard.acquire(timeout=1)
    except Timeout:
        raise already_running(folder) from None
    try:
        folder.logs.mkdir(exist_ok=True)
        arguments = {"recipe": as_parameter(settings), "name": plan.name_parameter(folder.name)}
        drive(arguments, {VARIABLE: str(space.root), **variables}, folder.pipeline_log)
    except InputError:
        if is_new and not folder.plan.exists():  # refused in planning, so there is no run to keep
            remove(folder.path)
        raise
    finally:
        guard.release()
    return Result.load(folder.result)


@in_workspace()
def prepare(recipe: Recipe, overrides: Overrides = (), *, workspace: str | Path = "workspace") -> Path:
    """Only download and shard.

    Args:
        recipe: A shipped recipe's name, a YAML file, or YAML text.
        overrides: Settings that outrank the recipe's: a mapping such as `{"train.epochs": 3}`, or `key=value` items.
        workspace: The folder for downloads, datasets, runs and published models.

    Returns:
        The dataset's folder.

    Raises:
        InputError: A setting or an input is wrong.
        TrainlaneError: The download or the sharding failed.
    """
    space = Workspace.at(workspace)
    settings, _, variables = _resolve(recipe, overrides, space)
    with shown_on_stderr(), credentials.provided(variables):
        console.step("download")
        if settings.model.weights:  # they may be named, and need an address
            settings = settings.spec.preparation.check_model(settings, None)
        downloads = download.fetch_all(settings, space)
        console.step("shard")
        return shard.make_dataset(settings, space, downloads).path
