"""A SeaweedFS server with one bucket, at an address that pods can reach."""

import contextlib
import json
import secrets
import subprocess

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from tests.cluster.api import NODE_IP, wait_for

BUCKET = "datasets"


@contextlib.contextmanager
def serving(folder, port=8330):
    """Gives a client, and the values of an OpenShift AI data connection. The next three ports are taken too."""
    key, secret, endpoint = secrets.token_hex(10), secrets.token_hex(20), f"http://{NODE_IP}:{port}"
    identity = {"name": "test", "credentials": [{"accessKey": key, "secretKey": secret}], "actions": ["Admin"]}
    folder.mkdir()
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    command = ["weed", "server", "-s3", "-s3.config=s3.json", "-dir=.", f"-ip={NODE_IP}", "-master.telemetry=false"]
    command += ["-master.volumeSizeLimitMB=8", "-master.electionTimeout=1s", "-volume.minFreeSpace=0"]
    command += [f"-{part}.port={port + place}" for place, part in enumerate(["s3", "master", "volume", "filer"])]
    client = boto3.client(
        "s3",
        endpoint_url=endpoint,
        aws_access_key_id=key,
        aws_secret_access_key=secret,
        region_name="us-east-1",
        config=Config(retries={"total_max_attempts": 1}),
    )

    def has_bucket():
        with contextlib.suppress(BotoCoreError, ClientError):
            return client.create_bucket(Bucket=BUCKET)

    connection = {
        "AWS_ACCESS_KEY_ID": key,
        "AWS_SECRET_ACCESS_KEY": secret,
        "AWS_S3_ENDPOINT": endpoint,
        "AWS_S3_BUCKET": BUCKET,
    }
    with (folder / "log").open("w") as log, subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as server:
        try:
            wait_for(has_bucket, 90)
            yield client, connection
        finally:
            server.kill()
