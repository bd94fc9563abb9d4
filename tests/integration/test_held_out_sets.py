"""Fixed and test sets of text, and what becomes of datasets that were split otherwise."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest

from tests.support import samples, steps, tiny_models
from tests.support.command import ROOT
from tests.support.tiny_models import write_rows
from trainlane import client
from trainlane.compat import flags, job, translate
from trainlane.data.images.prepare import ImageWriter
from trainlane.data.shards import identity
from trainlane.data.sources import credentials, fetch
from trainlane.errors import InputError
from trainlane.settings import load
from trainlane.stages.pointers import Downloads
from trainlane.stages.shard import make_dataset
from trainlane.workspace import AttemptFolder, Workspace

ROWS = [{"prompt": f"Count {n}", "response": "one two " * (n % 3 + 1)} for n in range(30)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny_models.make_tokenizer(folder)
    (folder / "config.json").write_text('{"model_type": "llama"}')
    return folder


@pytest.fixture
def shard(space, model):
    def shard(source, *overrides, fixed=None, **options):
        downloads = Downloads(data=str(source), data_digest=fetch(str(source), space).digest, base_model=str(model))
        if fixed:
            downloads.eval_data, downloads.eval_data_digest = str(fixed), fetch(str(fixed), space).digest
        return make_dataset(load("lora", overrides), space, downloads, **options)

    return shard


def folder_of(folder, **splits):
    for name, rows in splits.items():
        write_rows(folder / f"{name}.jsonl", rows)
    return folder


def rows_in(dataset):
    return {split: counts["rows"] for split, counts in dataset.manifest.details["splits"].items()}


def test_a_test_split_is_sharded_and_a_row_has_one_id_in_any_split(shard, tmp_path):
    dataset = shard(folder_of(tmp_path / "in", train=ROWS[:20], val=ROWS[20:24], test=ROWS[19:22]))
    assert rows_in(dataset) == {"train": 20, "eval": 4, "test": 3} and dataset.manifest.splits["train"].samples < 20
    assert any("include 1 of 3 test rows" in line for line in dataset.manifest.warnings)
    assert identity.sample_names(dataset.path, "test") == [f"test.jsonl, line {n}" for n in (1, 2, 3)]
    trained, held, tested = (
        identity.trained_ids(dataset.path),
        *(identity.sample_ids(dataset.path, split) for split in ("eval", "test")),
    )
    assert np.isin(tested, trained).tolist() == [True, False, False] and tested[1:].tolist() == held[:2].tolist()
    (dataset.path / "train.ids").unlink()
    assert identity.trained_ids(dataset.path).tolist() == trained.tolist() and len(trained) == 20


@pytest.mark.parametrize("test", [[{"prompt": "Count"}], [{"prompt": "Count", "response": ""}], []])
def test_a_test_split_without_answers_is_left_out(shard, tmp_path, test):
    dataset = shard(folder_of(tmp_path / "in", train=ROWS[:20], val=ROWS[20:], test=test))
    assert list(dataset.manifest.splits) == list(rows_in(dataset)) == ["train", "eval"]
    assert "the test split is left out" in dataset.manifest.warnings[0] and not list(dataset.path.glob("test*"))


def test_a_fixed_set_may_have_another_format_and_other_fields(shard, tmp_path):
    source = folder_of(tmp_path / "in", train=ROWS[:20], test=ROWS[20:])
    fixed = samples.write(tmp_path, {"fixed.csv": "answer,question\none two ,Count 0\nten,Count 99\n"}) / "fixed.csv"
    dataset = shard(source, "data.format=jsonl", fixed=fixed)
    assert rows_in(dataset) == {"train": 20, "eval": 2, "test": 10}
    assert any("include 1 of 2 evaluation rows" in line for line in dataset.manifest.warnings)
    fixed.write_text("answer,question\nten,Count 99\n")
    assert rows_in(shard(source / "train.jsonl", fixed=fixed)) == {"train": 20, "eval": 1}
    assert rows_in(shard(source, "data.format=jsonl", fixed=fixed))["eval"] == 1
    with pytest.raises(InputError, match=r"data\.eval_source holds text .* but data\.source holds prompt-response"):
        shard(source, fixed=write_rows(tmp_path / "plain.jsonl", [{"text": "one"}]))


@pytest.mark.parametrize(
    ("splits", "expected"),
    [
        ({"rows": 1}, {"eval": 1}),
        ({"train": 5}, {"eval": 5}),
        ({"train": 5, "test": 2}, {"eval": 2}),
        ({"val": 3, "test": 2}, {"eval": 3, "test": 2}),
    ],
)
def test_text_is_sharded_for_evaluation_alone(shard, tmp_path, splits, expected):
    source = folder_of(tmp_path / "in", **{name: ROWS[:count] for name, count in splits.items()})
    dataset = shard(source, evaluation_only=True)
    assert {name: split.samples for name, split in dataset.manifest.splits.items()} == expected
    assert dataset.manifest.details["stop_ids"] and not dataset.manifest.details["packed"]
    assert not len(identity.trained_ids(dataset.path))


def test_the_releases_datasets_have_the_ids_that_their_sources_get_today(tmp_path):
    with tarfile.open(ROOT / "tests/fixtures/release-1.tar.xz") as archive:
        samples.extract(archive, tmp_path)
    root, runs = tmp_path / "workspace", json.loads((tmp_path / "release.json").read_text())["runs"]
    for name in ("second", "lora"):
        old = root / json.loads((root / "runs" / name / "logs/train-1/job.json").read_text())["dataset"]
        recipe, *overrides = runs[name]
        new = client.prepare(recipe, [*overrides, "data.seed=5"], workspace=root)
        assert identity.trained_ids(old).tolist() == identity.trained_ids(new).tolist()
        assert sorted(identity.sample_ids(old, "eval")) == sorted(identity.sample_ids(new, "eval"))
        assert identity.sample_names(old, "eval") == [] != identity.sample_names(new, "eval")


def test_a_stored_dataset_keeps_its_split_and_its_loss_is_explained(space, tmp_path):
    source = samples.class_folders(tmp_path / "in", {"a": 8, "b": 8})
    given = [f"data.source={source}", "model.name=mnist-cnn", "train.max_steps=1"]
    settings = load("quickstart", given)
    writer = settings.spec.preparation.dataset(fetch(str(source), space), tmp_path, settings, space)
    old, new_key = space.datasets / next(iter(writer.earlier_keys())), writer.key()
    # Under the key that version 0.1 gave, a dataset with another split.
    shutil.copytree(samples.prepared(source, Workspace.at(tmp_path / "other"), "data.eval_fraction=0.5"), old)
    assert old.name != new_key and space.root / steps.run(space, "run", *given).result.dataset.path == old
    shutil.rmtree(old)
    refused = steps.run(space, "run", *given, "train.max_steps=2", code=2)
    assert f"began on {old}, which is damaged or gone" in refused.said("error")
    assert samples.prepared(source, space).name == new_key


def test_a_drop_in_job_that_began_without_its_test_split_continues(tmp_path):
    source, output = tmp_path / "in", tmp_path / "out"
    translation, space = translate.images(flags.parse([f"--data_path={source}"])), Workspace.at(output / "workspace")

    def started():
        drop_in = job.DropIn(translation, output, output)
        attempt = AttemptFolder(Path(drop_in.prepare()))
        drop_in.conclude(attempt, 1)
        return attempt.run.name

    for split in ("train", "val"):
        samples.class_folders(source / split, {"a": 2, "b": 2})
    first = started()
    samples.class_folders(source / "test", {"a": 1})
    writer = ImageWriter(fetch(str(source), space), translation.settings(), space)
    (dataset,) = space.datasets.glob("[!.]*")
    dataset.rename(space.datasets / next(writer.earlier_keys()))  # as version 0.1 wrote all three folders
    assert started() == first


def test_a_run_downloads_its_fixed_set_and_scores_test_images_of_another_shape(space, tmp_path, web):
    source = samples.class_folders(tmp_path / "in/train", {"a": 4, "b": 4}).parent
    samples.class_folders(source / "test", {"a": 2, "b": 1}, (40, 20), "jpg")
    fixed = samples.class_folders(tmp_path / "fixed", {"b": 5})
    address = web.put("/fixed.tgz", samples.tar_bytes(samples.files_of(fixed)))
    given = [f"data.source={source}", f"data.eval_source={address}", "model.name=mnist-cnn"]
    result = steps.run(space, "run", *given, "train.max_steps=1").result
    assert (result.evaluation["samples"], result.test["samples"]) == (5, 3)


def test_a_fixed_sets_signature_is_kept_out_of_the_settings():
    address = "http://127.0.0.1/fixed.tgz?Signature=s3cret"
    safe, variables = credentials.separate(load("quickstart", [f"data.eval_source={address}"]))
    assert "s3cret" not in safe.model_dump_json() and address in variables[credentials.SIGNED_URLS].split()
