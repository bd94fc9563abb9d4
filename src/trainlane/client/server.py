"""Runs and schedules on a pipeline server."""

import contextlib
import re
import secrets
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainlane.client import cluster
from trainlane.client.connection import Connection
from trainlane.client.cron import for_kfp
from trainlane.client.request import Overrides, Recipe
from trainlane.client.waiting import Waiter, state_of
from trainlane.errors import InputError, TrainlaneError
from trainlane.launch.base import Unreachable
from trainlane.launch.follow import retry
from trainlane.settings.load import find_recipe, suggest
from trainlane.stages.plan import name_parameter, run_name
from trainlane.workspace import Workspace
from trainlane.workspace.layout import MOUNT

_EXPERIMENT = "trainlane"


@dataclass(frozen=True)
class PipelineRun:
    """A run on a server. `name` is its folder in the workspace."""

    id: str
    name: str
    url: str
    _connection: Connection = field(repr=False, compare=False)

    def state(self) -> str:
        """Ask the server for the run's state.

        Returns:
            KFP's word for it, in lower case: pending, running, succeeded, failed, canceled and so on.

        Raises:
            TrainlaneError: The server cannot be reached.
        """
        return state_of(retry(lambda: self._connection.call(lambda client: client.get_run(self.id)), 30))

    def wait(self) -> None:
        """Follow the run to its end, and show what its steps report. Interrupting this leaves it running.

        A run that fails because a step's pod was evicted is retried.

        Raises:
            InputError: A step found a setting or an input wrong.
            Rejected: The gate refused the model.
            TrainlaneError: The run failed in another way, or was terminated.
        """
        Waiter(self._connection, self.id, self.name, self.url).wait()


@dataclass(frozen=True)
class Schedule:
    """`cron` is as the server has it: six fields, with seconds first. `url` is the page that lists its runs."""

    id: str
    name: str
    cron: str
    enabled: bool
    url: str


def _schedule(item: Any, connection: Connection) -> Schedule:
    cron, periodic = (getattr(item.trigger, name, None) for name in ("cron_schedule", "periodic_schedule"))
    when = cron.cron if cron else f"@every {periodic.interval_second}s" if periodic else ""
    url = connection.experiment_url(item.experiment_id)
    return Schedule(item.recurring_run_id, item.display_name, when, item.status != "DISABLED", url)


class Server:
    """A Kubeflow Pipelines server. In an OpenShift AI workbench it needs no arguments."""

    def __init__(self, endpoint: str = "", *, token: str = "", ca_bundle: str | Path = "", namespace: str = "") -> None:
        """Nothing is contacted until the first call.

        Args:
            endpoint: By default `KF_PIPELINES_ENDPOINT`, else the workbench's.
            token: A bearer token. By default `TRAINLANE_TOKEN`, else the workbench's.
            ca_bundle: A file with the certificates to trust.
            namespace: Yours on a multi-user server. By default this pod's.

        Raises:
            InputError: No server is known, or the CA bundle is not a file.
        """
        self._connection = Connection(endpoint, token, ca_bundle, namespace)

    def submit(
        self,
        recipe: Recipe,
        overrides: Overrides = (),
        *,
        image: str = "",
        volume: str = "",
        name: str = "",
        experiment: str = _EXPERIMENT,
        service_account: str = "",
    ) -> PipelineRun:
        """Check the settings, then start one run.

        Args:
            recipe: A shipped recipe's name, a YAML file, or YAML text.
            overrides: Settings that outrank the recipe's: a mapping such as `{"train.epochs": 3}`, or `key=value`
                items.
            image: The Trainlane image. By default `cluster.image`.
            volume: The PVC that holds the workspace. By default `cluster.volume`, else `trainlane`.
            name: The run's name. The same name again continues that run, and an empty one makes a new run.
            experiment: The KFP experiment. It is created if it is missing.
            service_account: The steps' service account. By default the server chooses.

        Returns:
            The run on the server.

        Raises:
            InputError: A setting is wrong or holds a secret, or the server refuses the request.
            TrainlaneError: The server cannot be reached.
        """
        name = run_name(name, find_recipe(str(recipe)))
        with _request(recipe, overrides, image, volume, name, service_account) as request:
            where = self._experiment_id(experiment)
            run = self._call(lambda client: client.run_pipeline(where, name, **request))
        return PipelineRun(run.run_id, name, self._connection.run_url(run.run_id), self._connection)

    def schedule(
        self,
        recipe: Recipe,
        overrides: Overrides = (),
        *,
        cron: str,
        name: str,
        image: str = "",
        volume: str = "",
        experiment: str = _EXPERIMENT,
        service_account: str = "",
    ) -> Schedule:
        """Start a run again and again, one at a time.

        Args:
            recipe: A shipped recipe's name, a YAML file, or YAML text.
            overrides: Settings that outrank the recipe's: a mapping such as `{"train.epochs": 3}`, or `key=value`
                items.
            cron: When, in the server's time zone, such as `0 2 * * *`.
            name: The schedule's name, and the start of each run's.
            image: The Trainlane image. By default `cluster.image`.
            volume: The PVC that holds the workspace. By default `cluster.volume`, else `trainlane`.
            experiment: The KFP experiment. It is created if it is missing.
            service_account: The steps' service account. By default the server chooses.

        Returns:
            The schedule.

        Raises:
            InputError: A setting or the times are wrong, or the name is taken.
            TrainlaneError: The server cannot be reached.
        """
        cron = for_kfp(cron)
        if not name:
            raise InputError("A schedule needs a name.")
        with _request(recipe, overrides, image, volume, f"{name}-*", service_account) as request:
            if any(existing.name == name for existing in self.schedules()):
                raise InputError(f"There is already a schedule '{name}'. Delete it, or choose another name.")
            where = self._experiment_id(experiment)
            request |= self._upload(request.pop("pipeline_package_path"), name)
            # With catch-up, a pause would end in a burst of runs.
            request |= {"cron_expression": cron, "max_concurrency": 1, "no_catchup": True}
            made = self._call(lambda client: client.create_recurring_run(where, name, **request))
        return _schedule(made, self._connection)

    def schedules(self) -> list[Schedule]:
        """List the server's schedules.

        Returns:
            All those in this namespace.

        Raises:
            TrainlaneError: The server cannot be reached.
        """
        found: list[Schedule] = []
        query = {"page_size": 100, "namespace": self._connection.namespace}
        while True:
            page = self._call(lambda client: client.list_recurring_runs(**query))
            found += [_schedule(item, self._connection) for item in page.recurring_runs or []]
            if not page.next_page_token:
                return found
            query["page_token"] = page.next_page_token

    def pause(self, schedule: str) -> None:
        """Start no more runs of a schedule. A run that has begun goes on.

        Args:
            schedule: A schedule's name or id.

        Raises:
            InputError: No schedule has that name, or several do.
            TrainlaneError: The server cannot be reached.
        """
        self._change(schedule, lambda client: client.disable_recurring_run)

    def resume(self, schedule: str) -> None:
        """Undo `pause`. Times that were missed are not made up for.

        Args:
            schedule: A schedule's name or id.

        Raises:
            InputError: No schedule has that name, or several do.
            TrainlaneError: The server cannot be reached.
        """
        self._change(schedule, lambda client: client.enable_recurring_run)

    def delete(self, schedule: str) -> None:
        """Remove a schedule. Its runs' folders stay.

        Args:
            schedule: A schedule's name or id.

        Raises:
            InputError: No schedule has that name, or several do.
            TrainlaneError: The server cannot be reached.
        """
        self._change(schedule, lambda client: client.delete_recurring_run)

    def _change(self, name: str, action: Callable[[Any], Callable[[str], object]]) -> None:
        known = self.schedules()
        ids = [schedule.id for schedule in known if name in (schedule.name, schedule.id)]
        if not ids:
            raise InputError(f"There is no schedule '{name}'.{suggest(name, (schedule.name for schedule in known))}")
        if len(ids) > 1:
            raise InputError(f"Several schedules are named '{name}'. Give one's id: {', '.join(ids)}.")
        self._call(lambda client: action(client)(ids[0]))

    def _upload(self, file: str, schedule: str) -> dict[str, str]:
        """Some servers never start a schedule that holds its pipeline, and drop any schedule's parameters."""
        slug = re.sub(r"[^a-z0-9]+", "-", schedule.lower())[:30]
        name = "-".join(filter(None, ("trainlane", slug.strip("-"), secrets.token_hex(3))))
        made = self._call(lambda client: client.upload_pipeline(file, name, namespace=self._connection.namespace))
        (version,) = self._call(lambda client: client.list_pipeline_versions(made.pipeline_id)).pipeline_versions
        return {"pipeline_id": made.pipeline_id, "version_id": version.pipeline_version_id}

    def _experiment_id(self, name: str) -> Any:
        namespace = self._connection.namespace
        return self._call(lambda client: client.create_experiment(name, namespace=namespace)).experiment_id

    def _call(self, action: Callable[[Any], Any]) -> Any:
        """Nothing is sent twice: the first request may have started a run."""
        try:
            return self._connection.call(action)
        except Unreachable as fault:
            raise TrainlaneError(str(fault)) from None


@contextlib.contextmanager
def _request(
    recipe: Recipe, overrides: Overrides, image: str, volume: str, name: str, account: str
) -> Iterator[dict[str, Any]]:
    Workspace(Path(MOUNT)).run(run_name(name, None))
    settings = cluster.for_pipeline(recipe, overrides, image, volume)
    with tempfile.TemporaryDirectory() as folder:
        cluster.write_pipeline(settings, file := Path(folder) / "pipeline.yaml", name_parameter(name))
        # These are the pipeline's defaults too. As parameters they show on the run's page.
        parameters = {"recipe": cluster.recipe_text(settings), "name": name_parameter(name)}
        yield {"pipeline_package_path": str(file), "params": parameters, "service_account": account or None}
