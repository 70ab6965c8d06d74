"""gs:// with credentials that obstore cannot read, and stand-ins for Google's servers."""

import ipaddress
import json
import ssl
import subprocess
import sys
import threading
import uuid
from contextlib import closing
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from scripts.testbed.s3 import Objects
from workers.errors import RunError
from workers.io import credentials
from workers.io.bucket import Bucket
from workers.io.credentials import Credentials
from workers.io.file_server import FileClient, FileServer, JobFiles

PROOF = "proof-of-identity"


class TokenService(BaseHTTPRequestHandler):
    """It exchanges the proof for a token, and that token for a service account's."""

    def do_POST(self):
        server = self.server
        body = self.rfile.read(int(self.headers["Content-Length"])).decode()
        token = f"token-{len(server.issued)}"
        bearer = (self.headers["Authorization"] or "").removeprefix("Bearer ")
        if self.path == "/token" and PROOF in body:
            status, answer = 200, {"access_token": token, "expires_in": server.seconds}
        elif bearer in server.issued and json.loads(body)["scope"]:
            end = datetime.now(UTC) + timedelta(seconds=server.seconds)
            status, answer = 200, {"accessToken": token, "expireTime": f"{end:%Y-%m-%dT%H:%M:%SZ}"}
        else:
            status, answer = 400, {"error": "invalid_grant"}
        server.issued += [token] * (status == 200)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *_):
        pass


def write_certificate(path):
    """google-auth impersonates only over HTTPS."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=tokens")
    host = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    draft = x509.CertificateBuilder(
        name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1)
    )
    pem = serialization.Encoding.PEM
    signed = draft.add_extension(host, False).sign(key, hashes.SHA256()).public_bytes(pem)
    form = (serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(signed + key.private_bytes(pem, *form))
    return path


@pytest.fixture
def google(s3, tmp_path, monkeypatch):
    """The token service. Google's storage is read as S3 is, so the S3 server stands in for it."""
    certificate = write_certificate(tmp_path / "certificate.pem")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate)
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificate))
    monkeypatch.setenv("https_proxy", "http://127.0.0.1:9")  # so that no request can leave
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("GOOGLE_BASE_URL", s3.url)
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "none")  # or google-auth would ask gcloud
    with ThreadingHTTPServer(("127.0.0.1", 0), TokenService) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        server.url = f"https://127.0.0.1:{server.server_port}"
        server.issued, server.used, server.seconds = [], [], 3600

        def check_token(request):
            server.used.append(request.headers.get("authorization", "").removeprefix("Bearer "))
            return None if server.used[-1] in server.issued else (401, b"")

        s3.before = check_token
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def log_in(google, tmp_path, monkeypatch):
    def write(kind):
        (tmp_path / "proof").write_text(PROOF)
        token_url = f"{google.url}/token"
        account = f"{google.url}/v1/projects/-/serviceAccounts/job@example.invalid"
        impersonation = {"service_account_impersonation_url": f"{account}:generateAccessToken"}
        federated = {
            "type": "external_account",
            "audience": "//iam.googleapis.com/projects/1/locations/global/workloadIdentityPools/a",
            "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
            "token_url": token_url,
            "credential_source": {"file": str(tmp_path / "proof")},
        }
        person = {"type": "external_account_authorized_user", "token_url": token_url}
        person |= {"refresh_token": PROOF, "client_id": "a", "client_secret": "b"}
        settings = {
            "federated": federated,
            "federated, as an account": federated | impersonation,
            "impersonated": {"type": "impersonated_service_account", "source_credentials": person}
            | impersonation,
            "gcloud's own": {"type": "authorized_user"},
        }
        (file := tmp_path / "credentials.json").write_text(json.dumps(settings[kind]))
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(file))

    return write


@pytest.fixture
def bucket(s3):
    """Google's client escapes a hyphen in a bucket's name, which moto does not undo."""
    return Objects(s3, f"bucket{uuid.uuid4().hex[:8]}")


@pytest.fixture
def store(bucket):
    bucket.put("file", b"contents")
    return Bucket(f"gs://{bucket.name}")


@pytest.mark.parametrize(
    ("kind", "exchanges"), [("federated", 1), ("federated, as an account", 2), ("impersonated", 2)]
)
def test_one_token_serves_every_request(google, log_in, store, kind, exchanges):
    log_in(kind)
    assert store.read_all(Path("file")) == b"contents" and store.list(Path()) == [Path("file")]
    assert len(google.issued) == exchanges and set(google.used) == {google.issued[-1]}


def test_a_token_is_renewed_before_it_expires(google, log_in):
    log_in("federated")
    google.seconds = 200
    assert credentials.google_token()["token"] == "token-0"
    google.seconds = 3600
    assert [credentials.google_token()["token"] for _ in range(2)] == ["token-1"] * 2


def test_credentials_that_are_turned_down_give_the_reason(google, log_in, store, tmp_path):
    log_in("federated")
    (tmp_path / "proof").write_text("stale")
    with pytest.raises(RunError, match=r"Google Cloud credentials cannot be used.*invalid_grant"):
        store.read_all(Path("file"))
    assert not google.used


def test_workers_get_the_file_only_if_it_works_on_their_nodes(log_in, monkeypatch):
    log_in("gcloud's own")
    sent = Credentials.here({"gs"})
    assert (set(sent.files), sent.lent) == ({"GOOGLE_APPLICATION_CREDENTIALS"}, set())
    log_in("federated")
    sent = Credentials.here({"gs"})
    assert (sent.files, sent.lent) == ({}, {"gs"})
    monkeypatch.setenv("GOOGLE_SKIP_SIGNATURE", "true")
    assert not Credentials.here({"gs"}).lent


def test_the_driver_lends_tokens_only_to_a_job_with_such_a_bucket(google, log_in):
    log_in("federated")
    server = FileServer("127.0.0.1", files=JobFiles(bucket_schemes={"s3"}))
    with closing(server), pytest.raises(RunError, match="lends no credentials"):
        FileClient(server.address).bucket_keys("gs")
    assert not google.issued


def test_workers_read_a_model_with_the_drivers_token(cluster, google, log_in, bucket, run, tiny):
    log_in("federated")
    model = bucket.upload(tiny(layers=2), "model").replace("s3:", "gs:")
    out, report = run(model, data=None, method="rtn", workers=2)
    assert [set(each["source_bytes"]) for each in report["workers"]] == [{"bucket"}] * 2
    assert google.issued == ["token-0"] and set(google.used) == {"token-0"}
    assert not [path for path in out.iterdir() if b"token-0" in path.read_bytes()]


WITHOUT = """
import sys
sys.modules.update(dict.fromkeys(["ray", "datasets", "obstore", "google.auth"]))
from orchestrator import quantize
print(quantize(*sys.argv[1:], workers=1, group_size=32, quiet=True)["status"])
"""


def test_one_worker_on_folders_needs_no_library_for_buckets(tiny, rows_file, tmp_path):
    command = [sys.executable, "-c", WITHOUT, tiny(layers=2), tmp_path / "out", rows_file]
    done = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert done.stdout == "complete\n", done.stderr
