"""The driver's record of saved activations: which there are, and which a run can start from."""

import json
from collections.abc import Collection
from dataclasses import asdict

from orchestrator.export.destination import Destination
from workers.durable import publish
from workers.passes.snapshots import Pace, Saved, file_name

Files = dict[int, Saved]  # by the number of the micro-batch


class Snapshots:
    """A snapshot is a block's inputs. It holds only for the `layout` that it was taken under."""

    def __init__(self, destination: Destination, layout: str, pace: Pace | None) -> None:
        """With no `pace`, none are taken."""
        self.folder = folder = destination.activations
        self.pace, self._layout, self._destination = pace, layout, destination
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
            destination.drop_activations()

    def start_for(self, block: int) -> int:
        """The last block up to this one whose inputs are known."""
        return max((at for at in self.by_block if at <= block), default=0)

    def add(self, block: int, parts: list[Files | None]) -> None:
        if any(part is None for part in parts):  # on a full disk, the rest only takes up room
            self._destination.reject(file_name(block, "*"))
            return
        files = {number: saved for part in parts for number, saved in (part or {}).items()}
        self.folder.mkdir(exist_ok=True)
        for saved in files.values():
            self._destination.adopt(saved.file, self.folder)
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

    def _record(self) -> None:
        blocks = {
            block: {number: asdict(saved) for number, saved in files.items()}
            for block, files in self.by_block.items()
        }
        draft = self._index.with_suffix(".tmp")
        draft.write_text(json.dumps({"layout": self._layout, "blocks": blocks}), encoding="utf-8")
        publish(draft, self._index)
