"""Chooses the files that go with a model's weights into an export or a push, and cleans them.

Only what a loader reads, the card and the licence are taken, since a model's folder often holds a
trainer's data and keys as well. This is decided before the work, so a refusal costs nothing.
"""

import json
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from orchestrator.base.secrets import clean_document, clean_settings, first_secret, redact
from orchestrator.source import loader_files as kinds
from orchestrator.source.finding import ModelSource
from orchestrator.source.loader_files import References, card_metadata, is_kind
from workers.errors import InputError, RunError, refusing, some
from workers.io.store import sync

# They describe the source's weights. The export has its own, or they would mislead its loaders.
_REPLACED = (
    "config.json",
    "hf_quant_config.json",
    "quantize_config.json",
    "model.safetensors.index.json",
    "pytorch_model.bin.index.json",
    "recipe.yaml",
    "shardline-report.*",
    "shardline.log",
)
# A loader would take these for the model. What only they hold is in the export's shards.
_RIVAL_WEIGHTS = ("*.safetensors", *kinds.PICKLED_WEIGHTS)
_CLEANED_BYTES = 16 << 20  # a larger file is never held in memory, so it is only searched
_CONTENT_HASH = re.compile(r"[0-9a-f]{30}")
_UNREADABLE = "broken links or unreadable"
_REASONS = {
    "training state": kinds.TRAINING_STATE,
    "other weights": (*kinds.OTHER_WEIGHTS, *kinds.TENSORS),
    "hidden files": kinds.HIDDEN_FILES,
    "possible secrets": kinds.SECRETS,
    "data": kinds.DATA,
}


@dataclass
class SideFiles:
    """The files of a model that are not its weights. All names are paths inside its folder."""

    source: ModelSource
    copied: dict[str, int] = field(default_factory=dict)  # their sizes
    included: list[str] = field(default_factory=list)  # those of them that the user asked for
    left_out: dict[str, list[str]] = field(default_factory=dict)  # by reason
    texts: dict[str, bytes] = field(default_factory=dict)  # the cleaned configs and documents
    removed: dict[str, list[str]] = field(default_factory=dict)  # the keys, by cleaned file
    needed_keys: frozenset[str] = frozenset()  # the model reads these, so their paths stay
    metadata: dict[str, Any] | None = field(default_factory=dict)  # the card's; None if unreadable

    @property
    def nbytes(self) -> int:
        return sum(self.copied.values())

    @property
    def notices(self) -> list[str]:
        notices = []
        if self.left_out:
            groups = "; ".join(f"{some(names, 20)} ({why})" for why, names in self.left_out.items())
            notices.append(
                f"left out, as no loader reads them: {groups}. To take files along, pass "
                "--include-files GLOB"
            )
        if self.removed:
            files = (f"{n} ({some(keys)})" if keys else n for n, keys in self.removed.items())
            notices.append(f"credentials or local paths were removed from {some(files, 20)}")
        if self.metadata is None:
            notices.append("the card states no licence, as the source's is not valid YAML")
        return notices

    def write(self, folder: Path) -> None:
        """Copy the files into `folder`, as real files even where the source has links."""
        store = self.source.store()
        for name in self.copied:
            path = self.source.folder / name
            if name not in self.texts and store.stat(path) is None:
                raise RunError(f"{path} was removed during the run")
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with (folder / name).open("wb") as copy:
                copy.writelines([self.texts[name]] if name in self.texts else store.pieces(path))
            sync(folder / name)
            if name not in self.texts and first_secret(_text_of(ModelSource(folder), name)):
                (folder / name).unlink()
                raise RunError(f"a credential was written into {path} during the run; remove it")


def sort_side_files(
    source: ModelSource,
    shards: Collection[str],
    include: Collection[str] = (),
    data: Iterable[Path] = (),
    outputs: Iterable[Path] = (),
) -> SideFiles:
    """Decide which of a model's files are taken along, and check each one that is.

    Args:
        source: The model, in a folder, on the Hub or in a bucket.
        shards: The names of its weight files, which are passed over.
        include: Globs for further files to take.
        data: The job's calibration and evaluation data, which may lie in the model's folder.
        outputs: The job's own folders, which may lie there too.

    Raises:
        InputError: A file that is needed holds a credential that cannot be removed, or is a link
            to an unrelated file; or a glob matches nothing.
    """
    with refusing():
        return _Sorter(source, shards, include, data, outputs).sort()


def require_no_secret(source: ModelSource, name: str, content: bytes | None = None) -> None:
    """Refuse a file that holds a credential. `content` stands in for what the source has."""
    pieces = _text_of(source, name) if content is None else [content]
    if line := first_secret([name.encode(errors="replace")]) or first_secret(pieces):
        raise InputError(
            f"{source.place}/{redact(name)}, line {line}: this looks like a token, a key or a "
            "password, and would be published with the model; remove it from that file"
        )


def _text_of(source: ModelSource, name: str) -> Iterable[bytes | memoryview]:
    store, path = source.store(), source.folder / name
    if name.endswith(".safetensors"):  # only the header is text
        length = int.from_bytes(store.read(path, 0, 8), "little")
        if length <= _CLEANED_BYTES:
            return [store.read(path, 8, length)]
    return store.pieces(path)


class _Sorter:
    def __init__(
        self,
        source: ModelSource,
        shards: Collection[str],
        include: Collection[str],
        data: Iterable[Path],
        outputs: Iterable[Path],
    ) -> None:
        self._source = source
        self._root = source.folder
        self._store = source.store()
        self._shards = set(shards)
        self._globs = [each.removeprefix("./").rstrip("/") for each in include]
        self._data = _identities(data)
        self._outputs = _identities(outputs)
        self._references = References(self._read, self._entries)

    def sort(self) -> SideFiles:
        side = SideFiles(self._source, needed_keys=self._references.needed_keys)
        left_out = defaultdict(list)
        for name, reason in self._walk("", ()):
            if reason is None:
                self._take(name, side)
            else:
                left_out[reason].append(redact(name))
        side.left_out = dict(left_out)
        side.included = [name for name in side.copied if self._is_asked_for(name)]
        for glob in self._globs:
            if not any(_matches(name, glob) for name in side.copied):
                raise InputError(
                    f"--include-files {glob} matches no file of {self._source.place} that can be "
                    "taken along; hidden files, keys and links are taken only by their exact names"
                )
        config = self._store.read_all(self._root / "config.json")
        side.texts["config.json"] = self._cleaned("config.json", config, side)
        require_no_secret(self._source, "config.json", side.texts["config.json"])
        if kinds.CARD in side.texts:
            place = f"{self._source.place}/{kinds.CARD}"
            side.metadata = card_metadata(side.texts[kinds.CARD], place)
        return side

    def _take(self, name: str, side: SideFiles) -> None:
        is_cleaned = is_kind(name, kinds.SETTINGS) or kinds.is_document(name)
        if is_cleaned and (content := self._read(name)) is not None:
            side.texts[name] = self._cleaned(name, content, side)
        require_no_secret(self._source, name, side.texts.get(name))
        side.copied[name] = len(side.texts[name]) if name in side.texts else self._size(name) or 0

    def _cleaned(self, name: str, content: bytes, side: SideFiles) -> bytes:
        """Return the very same bytes unless something has to be removed."""
        if kinds.is_document(name):
            is_text = b"\0" not in content and not content.startswith(b"%PDF")
            if is_text and (cleaned := clean_document(content)) != content:
                side.removed[name] = []
                return cleaned
            return content
        try:
            settings, keys = clean_settings(json.loads(content), side.needed_keys)
        except RecursionError:
            raise InputError(f"{self._source.place}/{name} is nested too deeply") from None
        except ValueError:  # no loader can read it either, but it is still searched as text
            return content
        if not keys:
            return content
        side.removed[name] = keys
        return json.dumps(settings, indent=2).encode() + b"\n"

    def _walk(self, prefix: str, above: Collection[Path]) -> Iterator[tuple[str, str | None]]:
        """Yield each file with the reason to leave it out, if there is one.

        A folder from which nothing is taken is yielded as one name, which ends in a slash.
        """
        folder = (self._root / prefix).resolve()
        above = {*above, folder, *folder.parents}
        for entry in sorted(self._entries(prefix)):
            name = prefix + entry
            path = self._root / name
            if name in self._shards or is_kind(name, _REPLACED):
                continue
            if _identities([path]) & self._outputs:
                continue  # this job's own, which is no part of the source
            if _identities([path]) & self._data and name not in self._globs:
                yield name, "calibration or evaluation data"
            elif not name.endswith("/"):
                yield name, self._reason(name)
            elif path.resolve() in above or (path.exists() and not os.access(path, os.R_OK)):
                yield name, _UNREADABLE
            else:
                inside = list(self._walk(name, above)) if self._may_hold_wanted(name) else []
                is_used = any(reason is None for _, reason in inside)
                yield from inside if is_used else [(name, _kind_of(name))]

    def _may_hold_wanted(self, folder: str) -> bool:
        starts = (re.split(r"[*?[]", f"{glob}/")[0] for glob in self._globs)
        return self._references.reach_into(folder) or any(
            folder.startswith(start) or start.startswith(folder) for start in starts
        )

    def _reason(self, name: str) -> str | None:
        is_rival = "/" not in name and is_kind(name, _RIVAL_WEIGHTS)
        is_read = self._references.is_read(name)
        is_document = kinds.is_document(name) or name == ".gitattributes"
        if is_rival or not (is_read or is_document or self._is_asked_for(name)):
            return _kind_of(name)
        if self._size(name) is None:
            return _UNREADABLE
        if name in self._globs or not self._is_unrelated_link(name):
            return None
        if not is_read:
            return "links to other files"
        raise InputError(
            f"{self._root / name} is a link to {(self._root / name).resolve()}, which would be "
            f"published under that name; remove the link, or pass --include-files {name}"
        )

    def _is_asked_for(self, name: str) -> bool:
        is_sensitive = is_kind(name, (*kinds.HIDDEN_FILES, *kinds.SECRETS))
        is_matched = not is_sensitive and any(_matches(name, glob) for glob in self._globs)
        return name in self._globs or is_matched

    def _is_unrelated_link(self, name: str) -> bool:
        """Whether links lead to a file that there is no cause to take for what `name` says."""
        root = self._root.resolve()
        target = (root / name).resolve()
        # The Hub's cache, git-annex and DVC keep each file under a hash of its content.
        if target == root / name or target.parent.name == "blobs":
            return False
        if _CONTENT_HASH.search(target.name):
            return False
        route = Path(os.path.relpath(target, root))
        if any(part.startswith(".") for part in route.parts if part != ".."):
            return True
        if name.endswith(".jinja"):
            return not re.search(rb"\{[{%]", self._read(name) or b"")
        if kinds.is_document(name):
            return not kinds.is_document(target.name)
        return target.name != Path(name).name and not is_kind(target.name, kinds.SIDE_FILES)

    def _entries(self, prefix: str) -> set[str]:
        folder = self._root / prefix
        here: list[Path] = []
        with suppress(OSError):  # it may be only on the server
            here = list(folder.iterdir())
        there = (
            name.removeprefix(prefix) for name in self._source.files if name.startswith(prefix)
        )
        return {
            *(f"{path.name}/" if os.path.isdir(path) else path.name for path in here),
            *("".join(name.partition("/")[:2]) for name in there),
        }

    def _size(self, name: str) -> int | None:
        path = self._root / name
        if os.path.isfile(path):
            return path.stat().st_size if os.access(path, os.R_OK) else None
        return self._source.files.get(name)

    def _read(self, name: str) -> bytes | None:
        size = self._size(name)
        is_small = size is not None and size <= _CLEANED_BYTES
        return self._store.read_all(self._root / name) if is_small else None


def _matches(name: str, glob: str) -> bool:
    """A glob that matches a folder matches all that is in it."""
    return name == glob or fnmatchcase(name, glob) or fnmatchcase(name, f"{glob}/*")


def _kind_of(name: str) -> str:
    return next((why for why, kind in _REASONS.items() if is_kind(name, kind)), "other files")


def _identities(paths: Iterable[Path]) -> set[tuple[int, int]]:
    """Return each file's device and inode, which are the same through any link or mount."""
    found = (path.stat() for path in paths if os.path.exists(path))
    return {(each.st_dev, each.st_ino) for each in found}
