"""Connect to S3, with credentials from the environment or the AWS files."""

import os
from collections.abc import Mapping
from typing import Any

from tune_sr.errors import InputError

S3_SECRETS = {
    "access_key": "AWS_ACCESS_KEY_ID",
    "secret_key": "AWS_SECRET_ACCESS_KEY",
    "session_token": "AWS_SESSION_TOKEN",
}


def _options(stated: Mapping[str, str]) -> dict[str, str | None]:
    """`stated` are options that go before the environment's."""
    environment = os.environ
    # A region that is given keeps the AWS library from asking the cloud's metadata service for one.
    region = environment.get("AWS_REGION") or environment.get("AWS_DEFAULT_REGION") or "us-east-1"
    endpoint = environment.get("AWS_ENDPOINT_URL_S3") or environment.get("AWS_ENDPOINT_URL")
    options = {"region": region, "endpoint_override": endpoint, **stated}
    if environment.get("AWS_ACCESS_KEY_ID") and environment.get("AWS_SECRET_ACCESS_KEY"):
        # Given outright, they keep working while they are hidden from Tune.
        options |= {key: environment.get(name) for key, name in S3_SECRETS.items()}
    return options


def s3_file_system() -> Any:
    """pyarrow's, for data files, of which only parts are read."""
    from pyarrow import fs

    return fs.S3FileSystem(connect_timeout=5, request_timeout=30, **_options({}))


def s3_client(stated: Mapping[str, str]) -> Any:
    """boto3's, for a run's files: pyarrow asks for a size first, and the file may be replaced after that.

    It repeats no request by itself.
    """
    import boto3
    from botocore.config import Config

    options = _options(stated)
    endpoint, scheme = options["endpoint_override"], options.get("scheme") or "https"
    config = Config(
        connect_timeout=5,
        read_timeout=30,
        retries={"total_max_attempts": 1},
        s3={"addressing_style": "path" if endpoint else "auto"},
        # Storage other than Amazon's often refuses the newer checksums.
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
    )
    try:
        return boto3.Session().client(
            "s3",
            region_name=options["region"],
            endpoint_url=f"{scheme}://{endpoint}" if endpoint and "://" not in endpoint else endpoint,
            use_ssl=scheme == "https",
            aws_access_key_id=options.get("access_key"),
            aws_secret_access_key=options.get("secret_key"),
            aws_session_token=options.get("session_token"),
            config=config,
        )
    except ValueError as error:
        raise InputError(f"S3: {error}. Check AWS_ENDPOINT_URL, AWS_DEFAULT_REGION and the URI.") from None
