"""Reach S3 and Google Cloud Storage through pyarrow, and work around the ways in which they differ from a disk."""

import os
import re
import time
from functools import cache
from typing import Any
from urllib.parse import parse_qsl, urlencode

from pyarrow import fs

from longrein_base.errors import InputError

_OUTAGE_SECONDS = 60  # A request is tried again for about this long.
_S3_ATTEMPTS = 8  # With pyarrow's pauses between them, these last about as long.
_CREDENTIALS = {"s3": "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY", "gs": "GOOGLE_APPLICATION_CREDENTIALS"}
_DENIED = re.compile(
    r"ACCESS_?DENIED|INVALID_?ACCESS_?KEY|SIGNATURE_?DOES_?NOT|status 403|PERMISSION_DENIED|UNAUTHENTICATED|OAuth2",
    re.IGNORECASE,
)


@cache
def filesystem(scheme: str, bucket: str, options: str) -> Any:
    """Open a bucket's pyarrow filesystem. On S3, `allow_delayed_open` cuts a small write from three requests to one."""
    given = dict(parse_qsl(options))
    if scheme == "gs":
        user = "anonymous@" if given.get("scheme") == "http" else ""  # An emulator, which must not get a token.
        query = urlencode({"retry_limit_seconds": str(_OUTAGE_SECONDS)} | given)
        return fs.FileSystem.from_uri(f"gs://{user}{bucket}?{query}")[0]
    if options:
        return fs.FileSystem.from_uri(f"s3://{bucket}?{urlencode({'allow_delayed_open': 'true'} | given)}")[0]
    endpoint, region = _s3_endpoint(), os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION")
    return fs.S3FileSystem(
        endpoint_override=endpoint,
        region=region or ("us-east-1" if endpoint else fs.resolve_s3_region(bucket)),
        retry_strategy=fs.AwsStandardS3RetryStrategy(max_attempts=_S3_ATTEMPTS),
        allow_delayed_open=True,
    )


def read_start(scheme: str, path: str, options: str, most: int) -> bytes:
    """Read up to `most` bytes from an object's start, in one request, so that all come from one version of it."""
    bucket, _, key = path.partition("/")
    if scheme == "s3":
        return _read_from_s3(bucket, key, options, most)
    with filesystem(scheme, bucket, options).open_input_stream(path, compression=None) as stream:
        return stream.read(most)


def names_in(store: Any, folder: str) -> set[str]:
    """List the names in a folder. GCS is listed recursively, as a flat listing omits folders that have no marker."""
    selector = fs.FileSelector(folder, allow_not_found=True, recursive=store.type_name == "gcs")
    return {info.path.removeprefix(f"{folder}/").partition("/")[0] for info in store.get_file_info(selector)}


def mistake_in(error: OSError, scheme: str, attempt: str) -> InputError | None:
    """Recognise a missing bucket or wrong credentials. pyarrow raises a plain OSError, with the code in its text."""
    if re.search("NO_SUCH_BUCKET|NoSuchBucket", str(error)):
        return InputError(f"{attempt}: there is no such bucket. Create it first.")
    if _DENIED.search(str(error)):
        return InputError(f"{attempt}: access was denied. Check {_CREDENTIALS[scheme]}.")
    return None


def _s3_endpoint() -> str | None:
    return os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")


def _read_from_s3(bucket: str, key: str, options: str, most: int) -> bytes:
    """Read an object's start with botocore, retrying through an outage.

    pyarrow asks for the size first, and so cuts short an object that is replaced before it asks for the bytes.
    botocore's own retries end within seconds, share one quota among threads, and do not cover an answer that breaks
    off.
    """
    from botocore import exceptions

    deadline, pause = time.monotonic() + _OUTAGE_SECONDS, 0.05
    while True:
        try:
            client = _s3_client(bucket, options)
            return client.get_object(Bucket=bucket, Key=key, Range=f"bytes=0-{most - 1}")["Body"].read()
        except exceptions.ClientError as error:
            code, status = error.response["Error"]["Code"], error.response["ResponseMetadata"]["HTTPStatusCode"]
            if code == "InvalidRange":  # The object is empty.
                return b""
            if code == "NoSuchKey":
                raise FileNotFoundError from None
            problem, is_transient = str(error), status >= 500 or status == 429
        except exceptions.BotoCoreError as error:
            network = exceptions.ConnectionError | exceptions.HTTPClientError | exceptions.IncompleteReadError
            problem, is_transient = str(error), isinstance(error, network)
        if not is_transient or time.monotonic() > deadline:
            raise OSError(problem)
        pause = min(2 * pause, 2)
        time.sleep(pause)


@cache
def _s3_client(bucket: str, options: str) -> Any:
    """Make a botocore client with the server and credentials of `filesystem`. Without credentials it is anonymous."""
    import botocore.config
    import botocore.session

    given, session = dict(parse_qsl(options)), botocore.session.get_session()
    endpoint = given.get("endpoint_override") or _s3_endpoint()
    if endpoint and "://" not in endpoint:
        endpoint = f"{given.get('scheme', 'https')}://{endpoint}"
    config = botocore.config.Config(
        retries={"total_max_attempts": 1},
        signature_version=None if session.get_credentials() else botocore.UNSIGNED,
        max_pool_connections=64,
        proxies={},  # pyarrow, which lists and writes, does not follow http_proxy either.
    )
    region = filesystem("s3", bucket, options).region or None
    return session.create_client("s3", region_name=region, endpoint_url=endpoint, config=config)
