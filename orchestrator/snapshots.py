"""The driver's record of saved activations: which there are, and which a run can start from."""

import json
import shutil
from collections.abc import Callable, Collection
from dataclasses import asdict
from pathlib import Path

from workers.durable import publish
from workers.passes.snapshots import Pace, Saved

Files = dict[int, Saved]  # by the number of the micro-batch


class Snapshots:
    """A snapshot is a block's inputs. It holds only for the `layout` that it was taken under."""

    def __init__(
        self, folder: Path, layout: str, pace: Pace | None, adopt: Callable[[str, Path], None]
    ) -> None:
        """With no `pace`, none are taken. `adopt` moves a worker's file to a folder."""
        self.folder, self.pace, self._layout, self._adopt = folder, pace, layout, adopt
        self.by_block: dict[int, Files] = {}
        self._index = folder / "index.json"
        try:
            stored = json.loads(self._index.read_bytes())
            if stored["layout"] == layout:
                self.by_block = {
                    int(block): {int(number): Saved(**each) for number, each in files.items()}
                    for block, files in stored["blocks"].items()
                }
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            pass  # none, or a torn record of what can be computed again
        if not self.by_block:
            self.discard()

    def start_for(self, block: int) -> int:
        """The last block up to this one whose inputs are known."""
        return max((at for at in self.by_block if at <= block), default=0)

    def add(self, block: int, parts: list[Files | None]) -> None:
        if any(part is None for part in parts):
            return
        files = {number: saved for part in parts for number, saved in (part or {}).items()}
        self.folder.mkdir(exist_ok=True)
        for saved in files.values():
            self._adopt(saved.file, self.folder)
        self.by_block[block] = files
        self._record()

    def prune(self, left: Collection[int]) -> None:
        """Remove those before the one from which the first unfinished block would start."""
        needed = self.start_for(min(left)) if left else float("inf")
        stale = [self.by_block.pop(at) for at in list(self.by_block) if at < needed]
        if stale:
            self._record()
        for saved in (each for files in stale for each in files.values()):
            (self.folder / saved.file).unlink(missing_ok=True)

    def discard(self) -> None:
        self.by_block = {}
        shutil.rmtree(self.folder, ignore_errors=True)

    def _record(self) -> None:
        blocks = {
            block: {number: asdict(saved) for number, saved in files.items()}
            for block, files in self.by_block.items()
        }
        draft = self._index.with_suffix(".tmp")
        draft.write_text(json.dumps({"layout": self._layout, "blocks": blocks}), encoding="utf-8")
        publish(draft, self._index)
