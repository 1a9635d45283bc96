"""Connect to S3, with credentials from the environment or the AWS files."""

import os
from collections.abc import Mapping
from typing import Any

S3_SECRETS = {
    "access_key": "AWS_ACCESS_KEY_ID",
    "secret_key": "AWS_SECRET_ACCESS_KEY",
    "session_token": "AWS_SESSION_TOKEN",
}


def connect_to_s3(stated: Mapping[str, str]) -> Any:
    """pyarrow's file system. `stated` are options that go before the environment's."""
    from pyarrow import fs

    environment = os.environ
    # A region that is given keeps the AWS library from asking the cloud's metadata service for one.
    region = environment.get("AWS_REGION") or environment.get("AWS_DEFAULT_REGION") or "us-east-1"
    endpoint = environment.get("AWS_ENDPOINT_URL_S3") or environment.get("AWS_ENDPOINT_URL")
    options = {"region": region, "endpoint_override": endpoint, **stated}
    if environment.get("AWS_ACCESS_KEY_ID") and environment.get("AWS_SECRET_ACCESS_KEY"):
        # Given outright, they keep working while they are hidden from Tune.
        options |= {key: environment.get(name) for key, name in S3_SECRETS.items()}
    return fs.S3FileSystem(connect_timeout=5, request_timeout=30, **options)
