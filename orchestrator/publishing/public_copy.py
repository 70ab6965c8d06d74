"""The public copy of an export: what loaders read, with no log, credential, path or node's name.

An earlier release may have made the export, so its files are chosen and checked again here.
"""

import json
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from orchestrator.base.secrets import clean_document, clean_settings
from orchestrator.export.ownership import PAGE, REPORT, read_report
from orchestrator.planning.file_kinds import CARD, SETTINGS, is_kind
from orchestrator.planning.side_files import SideFiles, require_no_secret, sort_side_files
from orchestrator.planning.source import ModelSource
from orchestrator.publishing.repository import RemoteFile
from orchestrator.recipe import load_recipe
from orchestrator.recipe.history import NOT_UNDERSTOOD, RECIPE, read_history
from orchestrator.report.card import render_card
from orchestrator.report.page import render_page
from workers.errors import InputError, some
from workers.storage.bucket import UNIQUE_SHARD
from workers.storage.headers import INDEX

# A key is private until it is listed here.
_PUBLIC_KEYS = """format status saved_by model versions trust_remote_code schedule cuts dtype
    batch_tokens data resumed_blocks replayed_blocks swept_blocks seconds driver_peak_rss_bytes
    precisions recipe loads_in_transformers serve_tp serving source_bytes bits_per_weight sparsity
    source_sparsity smoothed tokens_per_expert modules output_bytes copied_bytes shards files
    model_type source_tensors tensor_types unmatched_tensors evaluation card included
    pruned_experts""".split()  # noqa: SIM905


@dataclass(frozen=True)
class PublicCopy:
    shards: list[str]
    copied: list[str]  # the other files that go as they are
    rewritten: dict[str, bytes]
    files: dict[str, RemoteFile]  # all three kinds, as the Hub should have them afterwards
    notices: list[str]  # on what was left out or removed


def finished_export(export: ModelSource) -> dict[str, Any]:
    """Return an export's report, and refuse a folder that is unfinished or failed `--max-kl`."""
    if not (report := read_report(export.folder)):
        raise InputError(f"{export.place} is not a finished export: it has no readable {REPORT}")
    if report.get("status", "complete") != "complete":
        raise InputError(f"{export.place} did not pass --max-kl, so it is not pushed")
    return report


def public_copy(export: ModelSource, repo: str, include: Collection[str] = ()) -> PublicCopy:
    """Decide what is pushed to `repo`. `include` has globs for further files of the folder."""
    report = finished_export(export)
    shards = {e["file"]: RemoteFile(e["nbytes"], e["sha256"]) for e in report["shards"]}
    recorded = {entry["file"]: entry.get("sha256") for entry in report.get("files", ())}
    side = _side_files(export, report, include)
    refuse_local_parts(side)
    store = export.store()
    public = public_report(report)
    rewritten = dict(side.texts)
    if store.stat(export.folder / INDEX) is not None:
        rewritten[INDEX] = store.read_all(export.folder / INDEX)
    notices = side.notices
    recipes, is_complete = read_history(export.folder)
    if not is_complete:  # earlier releases carried a source's file on, whatever it held
        notices.append(NOT_UNDERSTOOD)
    if recipes:
        recipe = recipes[-1] | ({"earlier": recipes[:-1]} if recipes[:-1] else {})
        rewritten[RECIPE] = load_recipe(recipe, {}).to_yaml().encode()
    has_card = "card" in report and CARD in rewritten
    if has_card and store.checksum(export.folder / CARD) == recorded[CARD]:  # it is unedited
        rewritten[CARD] = clean_document(render_card(public, repo).encode())
    copied = sorted(side.copied.keys() - rewritten.keys())
    # A later push knows by these checksums whether a file has been edited on the Hub.
    sums = {name: RemoteFile.of(text) for name, text in rewritten.items()}
    sums |= {n: RemoteFile(side.copied[n], store.checksum(export.folder / n)) for n in copied}
    public["files"] = [{"file": n, "bytes": b, "sha256": s} for n, (b, s) in sorted(sums.items())]
    public["included"] = side.included
    public = json.loads(clean_document(json.dumps(public).encode()))
    rewritten[REPORT] = json.dumps(public, indent=2).encode() + b"\n"
    if "saved_by" not in report:
        rewritten[PAGE] = render_page(public).encode()
    for name in rewritten.keys() & {INDEX, RECIPE, REPORT, PAGE}:
        require_no_secret(export, name, rewritten[name])
    files = shards | sums | {name: RemoteFile.of(text) for name, text in rewritten.items()}
    return PublicCopy(list(shards), copied, rewritten, files, notices)


def refuse_local_parts(side: SideFiles) -> None:
    """Refuse to publish a config with a local path, which an export keeps if the model needs it."""
    for name in (name for name in side.texts if is_kind(name, SETTINGS)):
        try:
            _, keys = clean_settings(json.loads(side.texts[name]))
        except ValueError:
            continue
        if keys:
            raise InputError(
                f"{name} has a local path under {some(keys)}, which the model reads and nobody "
                "else could open; replace it in the source with a name on the Hub"
            )


def _side_files(export: ModelSource, report: dict[str, Any], include: Collection[str]) -> SideFiles:
    # A bucket also has the shards of a run that is replacing the export, or of a late worker.
    shards = {each["file"] for each in report["shards"]}
    shards |= set(filter(UNIQUE_SHARD.fullmatch, export.files))
    asked = [n for n in report.get("included", ()) if export.store().stat(export.folder / n)]
    side = sort_side_files(export, shards, [*asked, *include])
    # The Hub keeps a `.gitattributes` of its own.
    side.copied.pop(".gitattributes", None)
    side.metadata = {}
    return side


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
