"""Looks at machines before a run, and at runs afterwards."""

import html
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from trainlane.client.display import shown_on_stderr
from trainlane.client.remotely import also_on_pvc
from trainlane.client.request import Overrides, Recipe, explained, in_workspace, settings_of
from trainlane.data.sources import credentials
from trainlane.errors import InputError
from trainlane.remote import address
from trainlane.report import comparison, plain, verdict
from trainlane.report.facts import Facts
from trainlane.stages.doctor import Diagnosis, examine_here, examine_nodes
from trainlane.stages.finding import find_run
from trainlane.workspace import Workspace
from trainlane.workspace.files import write_text

__all__ = ["Diagnosis", "Page", "compare", "doctor", "report"]


@dataclass(frozen=True)
class Page:
    """A report or a comparison. A notebook shows the page, and `print` its gist."""

    text: str = field(repr=False)
    html: str = field(repr=False)
    path: Path | None

    def __str__(self) -> str:
        return self.text

    def _repr_html_(self) -> str:
        # A frame keeps the page's styles and the notebook's apart.
        style = "width: 100%; height: 900px; border: 0"
        return f'<iframe sandbox title="Trainlane" style="{style}" srcdoc="{html.escape(self.html)}"></iframe>'


def _saved(text: str, page: str, path: Path | None) -> Page:
    if path is not None:
        if path.suffix.lower() not in (".html", ".htm") or path.is_dir() or not path.parent.is_dir():
            raise InputError(f"Cannot write {path}. Name an .html file in a folder that exists.")
        write_text(path, page)
    return Page(text, page, path)


@also_on_pvc
def _report(run: str | Path, *, workspace: str | Path) -> Page:
    from trainlane.report import page  # jinja2 would slow every other command

    facts = Facts(find_run(run, workspace))
    return Page(plain.statements(verdict.statements(facts)), page.of_run(facts), facts.run.report)


@also_on_pvc
def _comparison(runs: Sequence[str | Path], *, workspace: str | Path) -> Page:
    from trainlane.report import page

    found = [Facts(find_run(run, workspace)) for run in runs]
    return Page(plain.tables(comparison.tables(found)), page.of_comparison(found), None)


@in_workspace()
def report(run: str | Path, *, workspace: str | Path = "workspace", output: str | Path | None = None) -> Page:
    """Write a run's report again, from what its folder now holds. The run may still be going.

    Args:
        run: A run's name, or its folder.
        workspace: The folder for downloads, datasets, runs and published models, or `pvc://CLAIM`.
        output: The `.html` file to write. By default the run's `report.html`, or for a PVC `RUN-report.html` here.

    Returns:
        The page.

    Raises:
        InputError: There is no such run.
    """
    made = _report(run, workspace=workspace)
    usual = Path(f"{Path(run).name}-report.html") if address.parse(workspace) else made.path
    return _saved(made.text, made.html, usual if output is None else Path(output))


@explained()
def compare(
    runs: Sequence[str | Path], *, workspace: str | Path = "workspace", output: str | Path | None = None
) -> Page:
    """Set runs side by side: their results, their speed, and the settings that differ.

    Args:
        runs: Two or more runs' names or folders.
        workspace: The folder for downloads, datasets, runs and published models, or `pvc://CLAIM`.
        output: An `.html` file to write, if any.

    Returns:
        The page.

    Raises:
        InputError: A run does not exist, or fewer than two are named.
    """
    if isinstance(runs, str | Path) or len(runs) < 2:
        raise InputError("Name two or more runs to compare. `trainlane runs` lists them.")
    made = _comparison(list(runs), workspace=workspace)
    return _saved(made.text, made.html, Path(output) if output else None)


@in_workspace()
def doctor(
    recipe: Recipe,
    overrides: Overrides = (),
    *,
    workspace: str | Path = "workspace",
    here: bool = False,
    sysfs: str | Path | None = None,
) -> Diagnosis:
    """Check the nodes that the recipe would get, without training.

    Args:
        recipe: A shipped recipe's name, a YAML file, or YAML text.
        overrides: Settings that outrank the recipe's: a mapping such as `{"train.epochs": 3}`, or `key=value` items.
        workspace: The folder for downloads, datasets, runs and published models.
        here: Whether to check only this machine, and start no job.
        sysfs: A folder that stands for /sys. It implies `here`.

    Returns:
        The findings. A fault of a node is among them, and raises nothing.

    Raises:
        InputError: A setting or an input is wrong.
    """
    space = Workspace.at(workspace)
    settings, variables = credentials.separate(settings_of(recipe, overrides, [Path.cwd(), space.root]))
    if here or sysfs is not None:
        return examine_here(settings, space, None if sysfs is None else Path(sysfs).expanduser())
    with shown_on_stderr(), credentials.provided(variables):
        return examine_nodes(settings, space)
