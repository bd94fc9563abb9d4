"""Workspaces that earlier releases wrote must open and continue. A fixture is never rewritten: a new format adds one.

`workspace-1` was made from `tests.support.samples.idx_folder`, which lies in it as `digits`, with `SETTINGS`. Its run
`finished` is published, and `stopped` was stopped after step 6.
"""

import tarfile

import numpy as np
import pytest
from PIL import Image
from safetensors.torch import load_file

from tests.support import samples, steps
from tests.support.command import ROOT
from tests.support.ranks import largest_difference, without_dropout
from trainlane import client
from trainlane.data.shards.reader import SplitReader
from trainlane.tasks.image_classification.task import ImageClassification

SETTINGS = [
    *("data.source=digits", "data.image_size=8", "data.augment=crop-flip", "model.name=mnist-cnn"),
    *("train.optimizer=sgd", "train.learning_rate=0.02", "train.batch_size=16", "train.epochs=3"),
    *("train.eval_epochs=0", "train.save_epochs=0", "gate.metric=loss", "gate.tolerance=0.001"),
]


@pytest.fixture(params=sorted(path.name for path in (ROOT / "tests/fixtures").glob("workspace-*.tar.gz")))
def stored(request, space):
    with tarfile.open(ROOT / "tests/fixtures" / request.param) as archive:
        samples.extract(archive, space.root)
    return space


def test_it_opens(stored, tmp_path):
    assert {run.name: run.status for run in client.runs(workspace=stored.root)} == {
        "finished": "succeeded",
        "stopped": "failed",
    }
    (model,) = client.models(workspace=stored.root)
    assert (model.version, model.current, model.run) == ("v0001", True, "finished")
    assert "accuracy" in client.report("finished", workspace=stored.root)._repr_html_()
    (dataset,) = stored.datasets.glob("[!.]*")
    assert sorted(SplitReader(dataset, "eval").read(np.arange(31)).labels) == sorted(samples.pictures(31)[1])
    Image.fromarray(samples.pictures(3)[0][2]).save(tmp_path / "two.png")
    assert ImageClassification.predict(model.path, [str(tmp_path / "two.png")])[0]["output"] == "2"


def test_its_stopped_run_continues_to_the_weights_of_its_finished_one(stored):
    """Without dropout, so that neither torch's generator nor the number of ranks matters."""
    result = steps.run(stored, "stopped", *SETTINGS, "cluster.nodes=2", hook=without_dropout).result
    assert result.dataset.reused and (result.resumed_from_step, result.steps) == (6, 21)
    assert [attempt.name for attempt in result.attempts] == ["train-1", "train-2"]
    # That job also scores the current model, for which the release kept no predictions.
    assert stored.run("stopped").attempt("train-2").predictions.exists()
    weights = (load_file(stored.run(name).model / "model.safetensors") for name in ("finished", "stopped"))
    assert largest_difference(*weights) < 1e-4 and result.gate.compared_with == "v0001"
