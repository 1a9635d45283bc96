"""Connect to S3 as the AWS variables and files say: the endpoint, the region, the profile and the keys."""

import os
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from tune_sr.errors import InputError
from tune_sr.support.retries import is_untrusted

S3_SECRETS = {
    "access_key": "AWS_ACCESS_KEY_ID",
    "secret_key": "AWS_SECRET_ACCESS_KEY",
    "session_token": "AWS_SESSION_TOKEN",
}


def s3_client(stated: Mapping[str, str], may_be_anonymous: bool = False) -> Any:
    """Return a boto3 client that does not retry. The `stated` options override all AWS settings.

    With `may_be_anonymous`, a user who has no credentials can still read public buckets.
    """
    import boto3
    from botocore import UNSIGNED
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError

    variable = os.environ.get
    scheme = stated.get("scheme") or "https"
    endpoint = (
        stated.get("endpoint_override") or variable("AWS_ENDPOINT_URL_S3") or variable("AWS_ENDPOINT_URL")
    )
    # Keys that are given outright keep working while their variables are hidden from Tune.
    keys = {name.lower(): variable(name) for name in S3_SECRETS.values()}
    try:
        session = boto3.Session(**keys if keys["aws_access_key_id"] and keys["aws_secret_access_key"] else {})
        config = Config(
            connect_timeout=5,
            read_timeout=30,
            retries={"total_max_attempts": 1},
            signature_version=UNSIGNED if may_be_anonymous and not session.get_credentials() else None,
            # Storage other than Amazon's often refuses the newer checksums.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        return session.client(
            "s3",
            region_name=stated.get("region") or variable("AWS_REGION") or session.region_name or "us-east-1",
            endpoint_url=f"{scheme}://{endpoint}" if endpoint and "://" not in endpoint else endpoint or None,
            use_ssl=scheme == "https",
            config=config,
        )
    except (ValueError, BotoCoreError) as error:
        raise InputError(f"S3: {error}. Check ~/.aws/config, the AWS variables and the URI.") from None


def s3_place() -> dict[str, str]:
    """Return the variables that lead another machine to the region and the endpoint which this one uses."""
    place = s3_client({}).meta
    is_amazons = (urlsplit(place.endpoint_url).hostname or "").endswith(".amazonaws.com")
    endpoint = {} if is_amazons else {"AWS_ENDPOINT_URL": place.endpoint_url}
    return {"AWS_DEFAULT_REGION": place.region_name} | endpoint


def error_code(error: Any) -> str:
    return error.response.get("Error", {}).get("Code", "")


def may_pass(error: Exception) -> bool:
    """Return whether a failed request is worth repeating: its connection broke, or the storage is busy."""
    from botocore import exceptions
    from urllib3.exceptions import HTTPError

    if isinstance(error, exceptions.ClientError):
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
        return status >= 500 or status in (408, 429) or error_code(error) == "RequestTimeout"
    broken = (
        exceptions.ConnectionError,
        exceptions.HTTPClientError,
        exceptions.IncompleteReadError,
        exceptions.CredentialRetrievalError,
        HTTPError,  # boto3 lets it through when TLS breaks in the body of an answer
    )
    return isinstance(error, broken) and not is_untrusted(error)
