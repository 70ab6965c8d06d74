"""A model in a bucket. Its weights are only ever read by range."""

import hashlib
import json
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from orchestrator.base.addresses import BucketUrl
from orchestrator.base.mirror import download, new_mirror
from orchestrator.planning import file_kinds as kinds
from orchestrator.planning.file_kinds import is_kind
from orchestrator.planning.source import ModelSource
from workers.errors import InputError, refusing
from workers.storage.bucket import Bucket, BucketFolder

_SMALL_BYTES = 1 << 20  # such files are searched for secrets before they are copied
_NEVER_READ = (*kinds.OTHER_WEIGHTS, *kinds.TRAINING_STATE, *kinds.HIDDEN, "*.safetensors")


@dataclass(frozen=True)
class BucketSource(ModelSource):
    def provide(
        self, side_files: Collection[str], shards: Collection[str], on_cluster: bool
    ) -> list[str]:
        assert isinstance(self.repo, BucketFolder)
        absent = [name for name in side_files if not (self.folder / name).exists()]
        with refusing():
            download(
                self.repo.name, {name: self.repo.objects[name] for name in absent}, self.folder
            )
        return []


def find_in_bucket(url: BucketUrl) -> BucketSource:
    """Only small files are fetched, unless weights are pickled."""
    bucket = Bucket(url)
    folder = new_mirror() / url.rpartition("/")[2]
    with refusing():
        objects = bucket.objects()
        if not objects:
            is_file = url.count("/") > 2 and bucket.find(Path()) is not None
            advice = "is a file; give the folder that holds config.json"
            raise InputError(f"{url} {advice}" if is_file else f"no such model folder: {url}")
        has_safetensors = any(name.startswith("model.safetensors") for name in objects)
        unread = (*_NEVER_READ, *(kinds.PICKLED_WEIGHTS if has_safetensors else ()))
        loaded = (*kinds.LOADED, "shardline-report.json")
        wanted = {
            name: each
            for name, each in objects.items()
            if (is_kind(name, loaded) or each.size <= _SMALL_BYTES) and not is_kind(name, unread)
        }
        download(url, wanted, folder)
    # A card or an export in the model's folder may change.
    versions = [
        (name, each.size, each.etag)
        for name, each in sorted(objects.items())
        if "/" not in name and is_kind(name, (*kinds.LOADED, "*.safetensors", "*.py"))
    ]
    revision = hashlib.sha256(json.dumps(versions).encode()).hexdigest()
    sizes = {name: each.size for name, each in objects.items()}
    return BucketSource(folder, BucketFolder(str(url), revision, objects), sizes)
