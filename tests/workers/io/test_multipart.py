"""Large files go to a bucket in parts, on a real S3 server."""

import hashlib
import os
import re
import threading
from pathlib import Path

import pytest
import torch

from workers.errors import RunError
from workers.formats.shards import BucketUploader
from workers.io import remote_folder
from workers.io.bucket import Bucket
from workers.io.remote_folder import PIECE_BYTES

PATH = Path("folder/file")


@pytest.fixture(scope="module")
def data():
    """Three parts."""
    return os.urandom(2 * PIECE_BYTES + 1000)


def part_of(request):
    return int(found[1]) if (found := re.search(r"partNumber=(\d+)", request.path)) else None


def is_completion(request):
    return request.method == "POST" and "uploadId" in request.path


def test_the_parts_of_a_shard_and_of_a_snapshot_are_sent_at_once(s3, bucket, data, tmp_path):
    together, seen = threading.Barrier(3, timeout=60), []

    def wait_for_the_other_parts(request):
        if part_of(request):
            together.wait()
            seen.append(bucket.names("out"))

    s3.before = wait_for_the_other_parts
    uploader = BucketUploader(Bucket(f"{bucket.url}/out"), Path("state"), tmp_path, None)
    writer = uploader.writer("model-00001")
    writer.add("weight", torch.frombuffer(bytearray(data), dtype=torch.uint8))
    (shard,) = writer.finish()
    name = uploader.put("saved", [data[:5], data[5:]], "activations")
    uploader.close()
    assert hashlib.sha256(bucket.get(f"out/{shard.file}")).hexdigest() == shard.sha256
    assert bucket.get(f"out/state/activations/{name}") == data
    assert seen == [[]] * 3 + [[shard.file]] * 3  # neither was there before it was whole
    assert not bucket.unfinished_uploads()


def test_a_part_that_fails_is_sent_again_alone(s3, bucket, data):
    answers = [(503, b""), (429, b"")]
    s3.before = lambda request: answers.pop() if part_of(request) == 2 and answers else None
    Bucket(bucket.url).put_unique(PATH, [data])
    assert bucket.get(str(PATH)) == data and not answers
    assert sorted(filter(None, map(part_of, s3.requests))) == [1, 2, 3]
    assert not bucket.unfinished_uploads()


def test_an_upload_outlasts_spoiled_answers(s3, bucket, data, monkeypatch):
    monkeypatch.setenv(remote_folder.STALL_VARIABLE, "0.5")
    s3.share, s3.stall_seconds = 0.4, 0.1
    for name in "ab":
        Bucket(bucket.url).put_unique(Path(name), [data])
        assert bucket.get(name) == data
    assert len(s3.spoiled) == 4


def test_an_upload_that_the_server_has_forgotten_is_begun_again(s3, bucket, data):
    answers = [(404, b"<Error><Code>NoSuchUpload</Code></Error>")]
    s3.before = lambda request: answers.pop() if is_completion(request) and answers else None
    Bucket(bucket.url).put_unique(PATH, [data])
    assert bucket.get(str(PATH)) == data and not answers and not bucket.unfinished_uploads()


@pytest.mark.parametrize("refused", [1, 3, "completion"])
def test_an_upload_that_is_refused_leaves_no_file_and_no_parts(s3, bucket, data, refused):
    def refuse(request):
        if refused == ("completion" if is_completion(request) else part_of(request)):
            return 403, b"<Error><Code>AccessDenied</Code></Error>"

    s3.before = refuse
    with pytest.raises(RunError, match="may not write there"):
        Bucket(bucket.url).put_unique(PATH, [data])
    assert not bucket.names("folder") and not bucket.unfinished_uploads()


@pytest.mark.parametrize("in_parts", [False, True])
def test_a_large_put_under_a_known_name_keeps_its_condition(
    s3, bucket, data, monkeypatch, in_parts
):
    if in_parts:
        monkeypatch.setattr("workers.io.bucket._LARGEST_PUT", PIECE_BYTES)
    store = Bucket(bucket.url)
    store.put(PATH, [data])
    with pytest.raises(FileExistsError):
        store.put(PATH, [data, b"!"])
    assert bucket.get(str(PATH)) == data and any(map(part_of, s3.requests)) == in_parts
