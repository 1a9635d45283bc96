"""Pass the driver's S3 settings to nodes that have none of their own."""

import os

from tune_sr.store.run import Run
from tune_sr.support.s3 import S3_SECRETS, s3_place

_PLACE = ("AWS_REGION", "AWS_DEFAULT_REGION", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3")


def credentials(run: Run) -> dict[str, str]:
    """Return the driver's variables, with the region and the endpoint that its AWS files may give."""
    if not run.files.is_remote:
        return {}
    names = [*S3_SECRETS.values(), *_PLACE]
    return s3_place() | {name: os.environ[name] for name in names if name in os.environ}


def adopt(variables: dict[str, str]) -> None:
    own_keys = S3_SECRETS["access_key"] in os.environ  # they are never mixed with the driver's
    for name, value in variables.items():
        if name in _PLACE or not own_keys:
            os.environ.setdefault(name, value)
