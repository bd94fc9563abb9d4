"""Copies a published version to S3, where a model server can point at its folder."""

import json
import os
from pathlib import Path

from trainlane.data.sources.s3 import connect
from trainlane.errors import InputError, TrainlaneError
from trainlane.workspace.models import PROVENANCE


def publish(version: Path, address: str) -> str:
    """Give the copy's address. S3 has no links, so the one object `current.json` says which is current."""
    client = connect()
    from boto3.exceptions import Boto3Error
    from botocore.exceptions import BotoCoreError, ClientError

    bucket, _, path = address.removeprefix("s3://").partition("/")
    bucket, prefix = bucket or os.environ.get("AWS_S3_BUCKET", ""), f"{path.strip('/')}/".lstrip("/")
    folder = f"{prefix}{version.name}/"
    copy = f"s3://{bucket}/{folder}"
    try:
        there = None
        if client.list_objects_v2(Bucket=bucket, Prefix=folder + PROVENANCE).get("Contents"):
            there = json.load(client.get_object(Bucket=bucket, Key=folder + PROVENANCE)["Body"])
        if there and there.get("files") != json.loads((version / PROVENANCE).read_bytes())["files"]:
            raise InputError(f"{copy} holds another model. Give each model a gate.copy_to of its own.")
        files = [] if there else [file for file in version.rglob("*") if file.is_file()]
        for file in sorted(files, key=lambda file: file.name == PROVENANCE):  # it comes last, to mark a whole copy
            client.upload_file(str(file), bucket, folder + file.relative_to(version).as_posix())
        pointer = json.dumps({"version": 1, "current": version.name, "uri": copy})
        client.put_object(Bucket=bucket, Key=f"{prefix}current.json", Body=pointer.encode())
    except (Boto3Error, BotoCoreError, ClientError) as error:
        raise TrainlaneError(
            f"The copy to {copy} failed, so the current model stays: {error}",
            "Check the bucket and the credentials (gate.secret, or the AWS_* variables), and run this again.",
        ) from None
    return copy
