"""A bucket's credentials: found on the driver's node, and lent to its workers."""

import json
import os
import re
import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

from workers.errors import RunError
from workers.io.remote_folder import STALL_VARIABLE, without_secrets

Keys = dict[str, Any]  # that expire, in obstore's form: AWS keys, or a Google token
_GOOGLE_FILE_VARIABLE = "GOOGLE_APPLICATION_CREDENTIALS"
_GCLOUD_LOGIN = "~/.config/gcloud/application_default_credentials.json"
_READ_BY_OBSTORE = ("service_account", "authorized_user")
_COME_FIRST = ("SERVICE_ACCOUNT", "SERVICE_ACCOUNT_PATH", "SERVICE_ACCOUNT_KEY", "BEARER_TOKEN")
_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_LEAST_LEFT = timedelta(minutes=6)  # obstore asks again once a token has five minutes left
_SETTINGS = ("AWS_", "GOOGLE_", "AZURE_", "GCE_METADATA_", STALL_VARIABLE)
# These name a file or a service of the driver's own node.
_NODES_OWN = re.compile(r"AWS_(CONTAINER_.*|ROLE_.*|.*PROFILE|CA_BUNDLE)|.*_FILE")
_KEY_FILES = ("APPLICATION_CREDENTIALS", "SERVICE_ACCOUNT", "SERVICE_ACCOUNT_PATH")
_LENT_FOR = timedelta(minutes=10)  # botocore renews its own before they have so little left
_lenders: dict[str, Callable[[], Keys]] = {}  # in a worker, by scheme
_refreshing = threading.Lock()


@dataclass(frozen=True, repr=False)
class Credentials:
    """What a worker needs to reach the job's buckets.

    They travel in a call to each worker, as Ray would show a runtime environment to all.
    """

    environment: dict[str, str]
    files: dict[str, bytes] = field(default_factory=dict)  # by the variable that names each
    lent: frozenset[str] = frozenset()  # the schemes whose keys the driver lends

    @staticmethod
    def here(schemes: Collection[str]) -> "Credentials":
        """Collect this node's credentials for buckets of these schemes, such as "s3"."""
        environment = {k: v for k, v in settings().items() if not _NODES_OWN.fullmatch(k)}
        places = {_GOOGLE_FILE_VARIABLE: str(_google_file())}
        for name in (f"GOOGLE_{each}" for each in _KEY_FILES):
            if name in environment:
                places[name] = environment.pop(name)
        if _needs_google_auth():  # the file names a file or a service of this node
            del places[_GOOGLE_FILE_VARIABLE]
        files = {name: Path(at).read_bytes() for name, at in places.items() if os.path.isfile(at)}
        environment |= aws_place() if "s3" in schemes else {}
        return Credentials(environment, files, frozenset(filter(_own_provider, schemes)))

    def install(self, lender: Callable[[str], Keys]) -> None:
        """Use these in a worker's process. Keys that expire are asked of `lender`, by scheme."""
        os.environ.update(self.environment)
        for name, contents in self.files.items():
            descriptor = os.memfd_create("credentials")  # so that no disk ever holds them
            os.write(descriptor, contents)
            os.environ[name] = f"/proc/self/fd/{descriptor}"
        _lenders.clear()
        _lenders.update({scheme: partial(lender, scheme) for scheme in self.lent})


def settings() -> dict[str, str]:
    """Return the environment variables that configure object stores."""
    return {name: value for name, value in os.environ.items() if name.startswith(_SETTINGS)}


def scheme_of(url: str) -> str:
    return url.partition(":")[0]


def provider(scheme: str) -> Callable[[], Keys] | None:
    """Return what gives this process its keys, or None if obstore finds them or needs none."""
    if scheme in _lenders:
        return _lenders[scheme]
    if (own := _own_provider(scheme)) is not None:
        own()  # to fail here, with a reason
    return own


def keys_to_lend(scheme: str) -> Keys:
    if (own := _own_provider(scheme)) is None:
        raise RunError(f"the driver no longer has credentials for {scheme}:// to lend")
    return own()


def _own_provider(scheme: str) -> Callable[[], Keys] | None:
    if scheme == "s3" and not _is_static(settings()):
        return _aws_keys
    return google_token if scheme == "gs" and _needs_google_auth() else None


def _aws_keys() -> Keys:
    """Get keys from a profile, a single sign-on, or the role of this pod or machine."""
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        found = _aws_session().get_credentials()
        keys = found and found.get_frozen_credentials()
    except (BotoCoreError, ClientError) as error:
        raise RunError(f"the AWS credentials cannot be used: {error}") from None
    if keys is None:
        raise RunError(
            "no AWS credentials were found; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or "
            "AWS_PROFILE, or for a public bucket AWS_SKIP_SIGNATURE=true"
        )
    return {
        "access_key_id": keys.access_key,
        "secret_access_key": keys.secret_key,
        "token": keys.token,
        "expires_at": datetime.now(UTC) + _LENT_FOR,
    }


def aws_place() -> dict[str, str]:
    """Return the region and the endpoint, from the environment or else the profile."""
    given = settings()
    profile = {} if "s3" in _lenders or _is_static(given) else _aws_profile()
    region = given.get("AWS_REGION") or given.get("AWS_DEFAULT_REGION") or profile.get("region")
    endpoints = (given.get(f"AWS_ENDPOINT{end}") for end in ("_URL_S3", "_URL", ""))
    endpoint = next(filter(None, endpoints), profile.get("endpoint_url"))
    return {k: v for k, v in (("AWS_REGION", region), ("AWS_ENDPOINT_URL_S3", endpoint)) if v}


def _is_static(environment: dict[str, str]) -> bool:
    is_public = environment.get("AWS_SKIP_SIGNATURE", "").lower() in ("1", "true")
    return is_public or bool(environment.get("AWS_ACCESS_KEY_ID"))


def _aws_profile() -> dict[str, str]:
    from botocore.exceptions import BotoCoreError

    try:
        return _aws_session().get_scoped_config()
    except BotoCoreError as error:
        raise RunError(f"the AWS profile cannot be used: {error}") from None


def _aws_session() -> Any:
    return _aws_session_for(frozenset(settings().items()))


@cache
def _aws_session_for(_: frozenset[tuple[str, str]]) -> Any:
    from botocore.session import Session

    session = Session()
    if metadata := os.environ.get("AWS_METADATA_ENDPOINT"):  # obstore's name for it
        session.set_config_variable("ec2_metadata_service_endpoint", metadata)
    return session


def google_token() -> Keys:
    """Get a token from google-auth, in obstore's form. It is renewed when about to expire."""
    from google.auth.exceptions import GoogleAuthError
    from google.auth.transport.requests import Request

    try:
        with _refreshing:
            found = _google_credentials(_google_file())
            if found.token is None or _expiry(found) - datetime.now(UTC) < _LEAST_LEFT:
                found.refresh(Request())
            return {"token": found.token, "expires_at": _expiry(found)}
    except (GoogleAuthError, OSError, ValueError) as error:
        cause = without_secrets(error)
        raise RunError(f"the Google Cloud credentials cannot be used: {cause}") from None


def _google_file() -> Path:
    """Return where the application default credentials are, if this node has any."""
    return Path(os.environ.get(_GOOGLE_FILE_VARIABLE) or os.path.expanduser(_GCLOUD_LOGIN))


def _needs_google_auth() -> bool:
    """Whether obstore cannot read the credentials, such as `external_account` ones."""
    is_public = os.environ.get("GOOGLE_SKIP_SIGNATURE", "").lower() in ("1", "true")
    if is_public or any(os.environ.get(f"GOOGLE_{name}") for name in _COME_FIRST):
        return False
    try:
        return json.loads(_google_file().read_bytes())["type"] not in _READ_BY_OBSTORE
    except (OSError, ValueError, LookupError, TypeError):  # obstore reports a file that is unfit
        return False


@lru_cache(maxsize=1)
def _google_credentials(_: Path) -> Any:
    import google.auth
    from google.auth.credentials import with_scopes_if_required

    # Given the scopes at once, it would also look up the project, which takes another permission.
    return with_scopes_if_required(google.auth.default()[0], _SCOPES)


def _expiry(credentials: Any) -> datetime:
    return credentials.expiry.replace(tzinfo=UTC)
