"""Telling an address, such as `s3://bucket/model`, from a path on this machine."""

import re

from orchestrator.base.redaction import redact
from workers.errors import InputError

# A `Path` keeps only one of the two slashes. fsspec chains schemes with `::`.
_ADDRESS = re.compile(r"\s*[a-z][\w+.-]*(::[\w+.-]+)*:/|.*://", re.IGNORECASE)
_PLACES = {
    "model": "the model",
    "checkpoint": "the checkpoint",
    "out": "the output",
    "scratch_dir": "--scratch-dir",
}


def refuse_addresses(arguments: dict[str, object]) -> None:
    """Check those of a call's arguments that are folders, before anything makes paths of them."""
    for key, name in _PLACES.items():
        if _ADDRESS.match(place := str(arguments.get(key))):
            address = redact(re.sub(r":/(?!/)", "://", place, count=1))
            raise InputError(
                f"{name} is the address {address}, and Shardline reads and writes only folders; "
                "give a local or mounted one, and copy to or from the address yourself"
            )
