"""What of an export is pushed: no log, and reports with no command, path or name of a node."""

import json
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

from orchestrator.export.contents import files_in
from orchestrator.export.ownership import LOG, PAGE, REPORT, read_report
from orchestrator.planning.file_kinds import CARD, HIDDEN, is_kind
from orchestrator.planning.source import ModelSource
from orchestrator.report.card import render_card
from orchestrator.report.page import render_page
from workers.errors import InputError
from workers.storage.bucket import UNIQUE_SHARD

# A key is private until it is listed here.
_PUBLIC_KEYS = """format status saved_by model versions trust_remote_code schedule cuts dtype
    batch_tokens data resumed_blocks replayed_blocks swept_blocks seconds driver_peak_rss_bytes
    precisions recipe loads_in_transformers serve_tp serving source_bytes bits_per_weight sparsity
    source_sparsity smoothed tokens_per_expert modules output_bytes copied_bytes shards files
    model_type source_tensors tensor_types unmatched_tensors evaluation card
    pruned_experts""".split()  # noqa: SIM905


@dataclass(frozen=True)
class PublicCopy:
    shards: dict[str, str]  # their SHA-256, by name
    copied: list[str]  # the other files that go as they are
    rewritten: dict[str, bytes]
    left_out: list[str]  # files in the folder that are no part of the export

    @property
    def names(self) -> set[str]:
        return {*self.shards, *self.copied, *self.rewritten}


def finished_export(export: ModelSource) -> dict[str, Any]:
    """Its report. Refuses any other folder."""
    if not (report := read_report(export.folder)):
        raise InputError(f"{export.place} is not a finished export: it has no readable {REPORT}")
    if report.get("status", "complete") != "complete":
        raise InputError(f"{export.place} did not pass --max-kl, so it is not pushed")
    return report


def public_copy(export: ModelSource, repo: str) -> PublicCopy:
    report = finished_export(export)
    present = {*files_in(export.folder), *export.files} - {REPORT, PAGE, LOG}
    shards = {entry["file"]: entry["sha256"] for entry in report["shards"]}
    others = {
        name
        for name in present - shards.keys()
        if not is_kind(name, HIDDEN) and not UNIQUE_SHARD.fullmatch(name)
    }
    recorded = {entry["file"]: entry for entry in report.get("files", ())}
    # The first release recorded only the shards.
    copied = others & {*recorded, CARD} if recorded else others
    public = public_report(report)
    rewritten = {}
    if "card" in report and CARD in copied:
        is_edited = export.store().checksum(export.folder / CARD) != recorded[CARD]["sha256"]
        if not is_edited:
            card = rewritten[CARD] = render_card(public, repo).encode()
            recorded[CARD] = {"file": CARD, "bytes": len(card), "sha256": sha256(card).hexdigest()}
    if recorded:
        public["files"] = [entry for name, entry in recorded.items() if name in copied]
    rewritten[REPORT] = json.dumps(public, indent=2).encode() + b"\n"
    if "saved_by" not in report:
        rewritten[PAGE] = render_page(public).encode()
    return PublicCopy(shards, sorted(copied - rewritten.keys()), rewritten, sorted(others - copied))


def public_report(report: dict[str, Any]) -> dict[str, Any]:
    public = {key: value for key, value in report.items() if key in _PUBLIC_KEYS}
    if "recipe" in report:
        public["recipe"] = {k: v for k, v in report["recipe"].items() if k != "earlier"}
    if workers := report.get("workers"):
        nodes = list(dict.fromkeys(worker.get("node") for worker in workers))
        public["workers"] = [
            worker | {"node": f"node {nodes.index(worker.get('node')) + 1}"} for worker in workers
        ]
    if count := len(report.get("notices") or ()) + len(report.get("restarts") or ()):
        public["notices"] = [
            f"the run gave {count} warning(s), which are left out of this public copy, as they "
            "may name files and nodes"
        ]
    return public
