"""Mirrors an object, or all objects under a prefix, from S3 onto the workspace."""

import contextlib
import hashlib
import os
import re
import shutil
import time
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from pydantic import Field

from trainlane import console
from trainlane.data.parallel import ordered_map
from trainlane.errors import InputError, TrainlaneError
from trainlane.workspace import Workspace
from trainlane.workspace.downloads import Download
from trainlane.workspace.files import exclusive, flush, key_of, xxh128_of
from trainlane.workspace.records import Record

_THREADS = 8
_TRIES = 3


@dataclass(frozen=True)
class _Object:
    key: str
    name: str  # below the mirror's folder
    etag: str
    size: int


class _Receipt(Record):
    """What an address held last time."""

    folder: str
    file: str  # empty for a prefix
    etags: dict[str, str] = Field(default_factory=dict)  # by name


def connect(*, may_be_anonymous: bool = False) -> Any:
    try:
        import boto3
        from botocore import UNSIGNED
        from botocore.config import Config
    except ImportError:
        raise InputError("s3:// needs the s3 extra: pip install 'trainlane[s3]'.") from None
    endpoint = os.environ.get("AWS_S3_ENDPOINT", "").strip()  # as an OpenShift AI data connection names it
    # A session of its own, as the shared one would keep the first credentials that it saw.
    session = boto3.Session(region_name=os.environ.get("AWS_DEFAULT_REGION") or "us-east-1")
    config = Config(
        connect_timeout=10,
        retries={"mode": "standard"},
        max_pool_connections=_THREADS,
        # Many stores other than AWS's refuse the checksums that are sent by default.
        request_checksum_calculation=os.environ.get("AWS_REQUEST_CHECKSUM_CALCULATION", "when_required"),
        signature_version=UNSIGNED if may_be_anonymous and session.get_credentials() is None else None,
    )
    return session.client(
        "s3",
        endpoint_url=(endpoint if "://" in endpoint else f"https://{endpoint}") if endpoint else None,
        config=config,
    )


def _single(key: str, etag: str, size: int) -> tuple[list[_Object], str]:
    name = PurePosixPath(key).name.lstrip(".") or "data"
    return [_Object(key, name, etag, size)], name


def _find(client: Any, bucket: str, path: str) -> tuple[list[_Object], str]:
    """The objects at an address, and the file's name if it is a single one."""
    from botocore.exceptions import ClientError

    try:
        return _list(client, bucket, path)
    except ClientError as error:
        if error.response["ResponseMetadata"]["HTTPStatusCode"] == 403 and path and not path.endswith("/"):
            with contextlib.suppress(ClientError):  # reading one object takes no right to list the bucket
                head = client.head_object(Bucket=bucket, Key=path)
                return _single(path, head["ETag"], head["ContentLength"])
        raise


def _list(client: Any, bucket: str, path: str) -> tuple[list[_Object], str]:
    prefix = path.rstrip("/") + "/" if path else ""
    found = []
    for page in client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=path):
        for item in page.get("Contents", []):
            key = item["Key"]
            if key == path and not key.endswith("/"):
                return _single(key, item["ETag"], item["Size"])
            if key.startswith(prefix) and not key.endswith("/"):
                name = key.removeprefix(prefix).lstrip("/")
                if ".." in name.split("/"):
                    raise InputError(f"s3://{bucket}/{key} would lie outside its folder. Rename it.")
                found.append(_Object(key, name, item["ETag"], item["Size"]))
    if not found:
        raise InputError(f"There is nothing at s3://{bucket}/{path}. Check the path.")
    return found, ""


def _partial_file(item: _Object, partial: Path) -> Path:
    return partial / hashlib.sha256(f"{item.key} {item.etag}".encode()).hexdigest()


def _reuse(objects: list[_Object], receipt: _Receipt, earlier: Download, partial: Path) -> None:
    """Take the objects that have not changed from the last copy, as hard links where the file system has them."""
    if (listing := earlier.listing()) is None:
        return
    partial.mkdir(parents=True, exist_ok=True)
    for item in objects:
        have, want = earlier.path / item.name, _partial_file(item, partial)
        want_again = receipt.etags.get(item.name) == item.etag and have.is_file() and not want.exists()
        if want_again and xxh128_of(have) == listing.files.get(item.name):
            try:
                want.hardlink_to(have)
            except OSError:
                shutil.copyfile(have, want)


def _fetch(client: Any, bucket: str, item: _Object, partial: Path) -> Path:
    """Fetch one version of one object, continuing from the bytes that an earlier try left."""
    from botocore.exceptions import BotoCoreError, FlexibleChecksumError

    path = _partial_file(item, partial)
    if path.exists() and path.stat().st_size == item.size:
        return path
    if path.exists() and path.stat().st_nlink > 1:  # it is another copy's too, so it must not be appended to
        path.unlink()
    failures = mismatches = 0
    with path.open("ab") as file:
        while (offset := file.tell()) < item.size:
            rest = {"Range": f"bytes={offset}-"} if offset else {}  # only a whole object comes with its checksum
            try:
                answer = client.get_object(Bucket=bucket, Key=item.key, IfMatch=item.etag, **rest)
                file.writelines(answer["Body"].iter_chunks(1 << 20))
            except FlexibleChecksumError:
                file.seek(file.truncate(0))
                if (mismatches := mismatches + 1) >= _TRIES:
                    raise
            except BotoCoreError:
                failures = 1 if file.tell() > offset else failures + 1
                if failures >= _TRIES:
                    raise
                time.sleep(failures)
    flush(path)
    return path


def _transfer(client: Any, bucket: str, objects: list[_Object], target: Download, partial: Path) -> None:
    partial.mkdir(parents=True, exist_ok=True)
    progress, done = console.Progress("downloading", sum(item.size for item in objects)), 0
    files = []
    for item, file in ordered_map(lambda item: (item, _fetch(client, bucket, item, partial)), objects, _THREADS):
        files.append(file)
        done += item.size
        progress.update(done, console.size(done))
    with target.writing(origin=partial.name) as staging:
        for item, file in zip(objects, files, strict=True):
            (staging / item.name).parent.mkdir(parents=True, exist_ok=True)
            file.rename(staging / item.name)
    for stale in partial.iterdir():
        stale.unlink()
    partial.rmdir()


def _explain(address: str, error: Any) -> TrainlaneError:
    name = type(error).__name__
    code = getattr(error, "response", {}).get("Error", {}).get("Code", name)
    if re.search("Credentials|AccessDenied|AccessKey|Signature|403", code):
        return InputError(
            f"{address} was refused ({code}). On a cluster, name a data connection's secret in data.secret; "
            "elsewhere set AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_S3_ENDPOINT."
        )
    if code in ("NoSuchBucket", "ParamValidationError"):
        return InputError(f"The bucket of {address} does not exist. Write s3://BUCKET/PATH.")
    if name == "FlexibleChecksumError":
        return TrainlaneError(f"An object of {address} keeps arriving with another checksum than the store has for it.")
    if name == "SSLError":
        return InputError(f"The certificate of {address} is not trusted. Name your CA in AWS_CA_BUNDLE.")
    if code == "PreconditionFailed":
        return TrainlaneError(f"{address} changed during the download. Run again.")
    return TrainlaneError(f"The download of {address} failed: {error}")


def mirror(address: str, workspace: Workspace) -> tuple[Path, bool]:
    """The local file or folder, and whether anything was transferred."""
    client = connect(may_be_anonymous=True)
    from botocore import exceptions

    bucket, _, path = address.removeprefix("s3://").partition("/")
    bucket = bucket or os.environ.get("AWS_S3_BUCKET", "")
    key = key_of(client.meta.endpoint_url, bucket, path)
    receipt_path = workspace.downloads / ".seen" / f"{key}.json"
    with exclusive(receipt_path, "downloading the same objects"):
        receipt, partial = _Receipt.peek(receipt_path), workspace.downloads / ".partial" / key
        earlier = Download(workspace, receipt.folder) if receipt else None
        try:
            objects, file = _find(client, bucket, path)
            target = Download(workspace, key_of(key, [(item.name, item.etag, item.size) for item in objects]))
            with exclusive(target.path, "downloading the same objects"):
                if target.is_unlisted:
                    target.adopt(key, {item.name: item.size for item in objects})
                if is_new := not target.is_reusable():
                    if receipt and earlier:
                        _reuse(objects, receipt, earlier, partial)
                    _transfer(client, bucket, objects, target, partial)
        except (exceptions.BotoCoreError, exceptions.ClientError) as error:
            is_offline = isinstance(error, exceptions.EndpointConnectionError | exceptions.ConnectTimeoutError)
            if not (is_offline and receipt and earlier and (earlier.is_unlisted or earlier.is_reusable())):
                raise _explain(address, error) from None
            console.warn(f"cannot check {address} for changes (no connection); using the earlier download")
            return earlier.path / receipt.file, False
        _Receipt(folder=target.path.name, file=file, etags={o.name: o.etag for o in objects}).save(receipt_path)
    return target.path / file, is_new
