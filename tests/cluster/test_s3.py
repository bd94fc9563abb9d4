"""Reading from and publishing to a real S3 server. Pods do so in test_runs.py."""

import json
import os

import pytest

from tests.cluster import s3
from tests.support import samples
from trainlane.data.sources import fetch, s3_upload
from trainlane.errors import InputError


def test_mirrors_follow_the_bucket_and_a_copy_never_replaces_another_model(api, space, tmp_path, monkeypatch):
    files = {"a.txt": b"alpha", "b/c d.bin": os.urandom(200_000), "empty": b""}
    address = f"s3://{s3.BUCKET}/set"
    with s3.serving(tmp_path / "s3", port=8340) as (store, connection):
        for name, value in (connection | {"AWS_MAX_ATTEMPTS": "1"}).items():
            monkeypatch.setenv(name, value)
        for name, content in (files | {"../settings/other.txt": b"a neighbour"}).items():
            store.put_object(Bucket=s3.BUCKET, Key=os.path.normpath(f"set/{name}"), Body=content)

        assert samples.files_of(fetch(address, space).path) == files and not fetch(address, space).transferred
        store.put_object(Bucket=s3.BUCKET, Key="set/a.txt", Body=b"omega")
        assert samples.files_of(fetch(address, space).path) == files | {"a.txt": b"omega"}
        copies = list(space.downloads.glob("[!.]*/b/c d.bin"))
        assert len(copies) == 2 and copies[0].samefile(copies[1])  # only what had changed was fetched
        assert fetch(f"{address}/a.txt", space).path.read_bytes() == b"omega"
        for wrong, message in {f"{address}s": "There is nothing at", "s3://absent/set": "does not exist"}.items():
            with pytest.raises(InputError, match=message):
                fetch(wrong, space)

        def publish(folder, weights):
            made = {"model.bin": weights, "provenance.json": json.dumps({"files": {"model.bin": weights}})}
            return s3_upload.publish(samples.write(tmp_path / folder / "v0001", made), f"s3://{s3.BUCKET}/served")

        copy = publish("ours", "first")
        assert publish("ours", "first") == copy
        with pytest.raises(InputError, match="holds another model"):
            publish("theirs", "second")
        assert fetch(f"{copy}model.bin", space).path.read_bytes() == b"first"

        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
        with pytest.raises(InputError, match="was refused"):
            fetch(address, space)
    assert (fetch(address, space).path / "a.txt").read_bytes() == b"omega"  # with the server gone
