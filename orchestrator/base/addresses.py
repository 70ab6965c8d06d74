"""Telling a bucket or another address, such as `s3://bucket/model`, from a path on this machine."""

import os
import re

from orchestrator.base.redaction import escape_controls, redact
from workers.errors import InputError

# A `Path` keeps only one of the two slashes. fsspec chains schemes with `::`.
_ADDRESS = re.compile(r"\s*[a-z][\w+.-]*(::[\w+.-]+)*:/|.*://", re.IGNORECASE)
_BUCKET = re.compile(r"\s*(s3|gs|az)://?(.*)", re.IGNORECASE | re.DOTALL)
_PLACES = {
    "model": "the model",
    "checkpoint": "the checkpoint",
    "out": "the output",
    "scratch_dir": "--scratch-dir",
}


class BucketUrl(str):
    """`SCHEME://BUCKET[/FOLDER]`, with no slash at its end."""

    def holds(self, other: str) -> bool:
        return f"{other}/".startswith(f"{self}/")


def bucket_url(place: object) -> BucketUrl | None:
    """Return a place in a bucket in its normal form, or None for anything else."""
    found = _BUCKET.fullmatch(os.fspath(place)) if isinstance(place, str | os.PathLike) else None
    if found is None:
        return None
    parts = [part for part in found[2].split("/") if part]
    url = f"{found[1].lower()}://{'/'.join(parts)}"
    if not parts or not re.fullmatch(r"[\w.-]+", parts[0]) or {".", ".."} & {*parts}:
        raise InputError(
            f"{escape_controls(redact(url))} is not of the form {found[1].lower()}://BUCKET/FOLDER"
            "; credentials come from the environment, never from the address"
        )
    return BucketUrl(url)


def refuse_addresses(arguments: dict[str, object], buckets: bool = False) -> None:
    """Check those of a call's arguments that are folders, before anything makes paths of them."""
    for key, name in _PLACES.items():
        may_be_bucket = buckets and key != "scratch_dir"
        given = arguments.get(key)
        place = str(given) if isinstance(given, str | os.PathLike) else ""
        if _ADDRESS.match(place) and not (may_be_bucket and bucket_url(place)):
            address = redact(re.sub(r":/(?!/)", "://", place, count=1))
            others = ", or a bucket as s3://, gs:// or az://" if may_be_bucket else ""
            raise InputError(
                f"{name} is the address {address}, which cannot be used here; give a local or "
                f"mounted folder{others}"
            )
