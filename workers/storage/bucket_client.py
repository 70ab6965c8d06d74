"""obstore's client for a bucket, and what its errors mean."""

import re
from datetime import timedelta
from functools import lru_cache
from typing import Any

from workers.storage import credentials, retries
from workers.storage.retries import Retryable, stall_seconds, without_secrets

_SLOWEST_UPLOAD = 2 << 20  # bytes a second
_PART_RETRIES = 4  # before the whole upload is begun again
_STATUS = re.compile(r"status(?: code)?:? (\d{3})")
_CODE = re.compile(r"<Code>(\w+)</Code>")
_NO_IDENTITY = ("computeMetadata", "identity/oauth2", "latest/api/token")
_WRONG_KEYS = {"InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken"}
_WRONG_KEYS |= {"AuthenticationFailed", "InvalidClientTokenId"}


def client_for(bucket: str, upload_bytes: int = 0, in_parts: bool = False) -> Any:
    """No answer comes until an upload has been sent, so a large one may be silent for longer.

    Callers try their requests again themselves, as obstore would not for a conditional put. But
    only obstore can send one part of a multipart upload again.
    """
    silence = stall_seconds() + (1 << upload_bytes.bit_length()) // _SLOWEST_UPLOAD
    max_retries = _PART_RETRIES if in_parts else 0
    return _client(bucket, silence, max_retries, frozenset(credentials.settings().items()))


@lru_cache(maxsize=64)
def _client(bucket: str, silence: float, max_retries: int, _: frozenset[tuple[str, str]]) -> Any:
    from obstore.store import from_url

    options: dict[str, Any] = {
        "retry_config": {"max_retries": max_retries},
        "client_options": {
            "allow_http": True,  # only an endpoint that the user has set can be such
            "read_timeout": timedelta(seconds=silence),
            "timeout": timedelta(seconds=silence + retries.PIECE_S),
        },
    }
    scheme = credentials.scheme_of(bucket)
    if scheme == "s3":
        place = credentials.aws_place()
        names = {"AWS_REGION": "region", "AWS_ENDPOINT_URL_S3": "endpoint"}
        options["config"] = {names[name]: value for name, value in place.items()}
    options["credential_provider"] = credentials.provider(scheme)
    return from_url(bucket, **options)


def status_of(error: Exception) -> int | None:
    if found := _STATUS.search(str(error)):
        return int(found[1])
    by_kind = {
        "FileNotFoundError": 404,
        "NotFoundError": 404,
        "AlreadyExistsError": 412,
        "PreconditionError": 412,
        "PermissionDeniedError": 403,
        "UnauthenticatedError": 401,
    }
    return by_kind.get(type(error).__name__)


def is_missing_bucket(error: Exception) -> bool:
    return any(code in str(error) for code in ("NoSuchBucket", "ContainerNotFound"))


def as_retryable(error: Exception) -> Retryable | None:
    text = str(error)
    if (status := status_of(error)) is not None:
        # S3 answers 409 while two conditional puts race, and 400 to an upload that stalled.
        passing = "ConditionalRequestConflict" in text or "RequestTimeout<" in text
        passing |= "NoSuchUpload" in text  # it was completed, and the answer was lost
        return Retryable() if status in retries.BUSY or passing else None
    if isinstance(error, ConnectionError):
        return Retryable()
    if type(error).__name__ != "GenericError" or not re.search(
        "HTTP error|HttpError|Reqwest", text
    ):
        return None
    return Retryable(is_unreachable="kind: Connect" in text)


def cause_of(error: Exception, writes: bool) -> str:
    """An answer's body may repeat the key, so only its code is quoted."""
    text = str(error)
    status = status_of(error)
    code = found[1] if (found := _CODE.search(text)) else None
    answer = " ".join(str(each) for each in (status, code) if each)
    if any(sign in text for sign in _NO_IDENTITY):
        return "no credentials were found, neither in the environment nor for this machine"
    if is_missing_bucket(error) or status == 404:
        return "there is no such bucket"
    if status == 401 or code in _WRONG_KEYS:
        return f"the credentials are wrong or have expired ({answer})"
    if status == 403:
        return f"the credentials may not {'write' if writes else 'read'} there ({answer})"
    if status == 301 or code == "AuthorizationHeaderMalformed" or "without LOCATION" in text:
        return "the bucket is in another region; set AWS_REGION"
    return f"the server answers {answer}" if status else without_secrets(error)
