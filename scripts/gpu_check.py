"""Check the CUDA path against the CPU's on one GPU, and time it.

    python scripts/gpu_check.py [--device cpu --tiny] [--only PART ...]

The weights are random, and shaped like Llama-3-8B's and Qwen3-30B-A3B's blocks. It needs neither
Ray, a network nor `datasets`. The exit status is 1 if a result is wrong; a missed aim is only said.
"""

import argparse
import itertools
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest import mock

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from orchestrator import quantize
from scripts.gpu import baseline, kernel_checks, rates
from scripts.readback import decode, distance, read_tensors
from scripts.shaped import SHAPES, save_shaped
from workers import worker
from workers.compress import kernels
from workers.context import WAYS
from workers.errors import size
from workers.runtime.device import full_precision
from workers.runtime.timeline import Timeline

DENSE = "Llama-3-8B"
EXPERTS = "Qwen3-30B-A3B"
PARTS = ("kernels", "agreement", "rates", "speed", "forward")
AIMS = {"pipeline": 3.0, "sequential": 1.5}  # times the baseline's speed
_TINY = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16, "num_attention_heads": 4}
_TINY_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_VOCABULARY = 8192


class Check:
    def __init__(self, device: torch.device, tiny: bool, work: Path) -> None:
        self.device = device
        self.tiny = tiny
        self.work = work
        self.wrong = 0
        self.group, self.length, self.rows = (32, 32, 8) if tiny else (128, 2048, 512)
        self._serial = itertools.count()

    def kernels(self) -> None:
        if self.device.type != "cuda":
            print("kernels: they run on a GPU only")
            return
        with full_precision():
            if obstacle := kernels.obstacle(self.device):
                self.judge(False, f"the kernels cannot be used: {obstacle}")
                return
            for case, wrong in kernel_checks.compare_panels(self.device, rows=1000):
                self.judge(not wrong, f"{case}: {wrong} rows differ from the reference's")
            for name, share, ratio in kernel_checks.compare_matrices(self.device, 200, 400):
                said = f"a whole matrix, {name}: {ratio:.4f} times torch's loss"
                self.judge(abs(ratio - 1) < 0.01, f"{said}; {share:.2%} of weights differ")

    def agreement(self) -> None:
        """Compares errors, not codes: float noise flips codes even between correct runs."""
        for name, schedule in itertools.product((DENSE, EXPERTS), AIMS):
            source = self.model(name, 1)
            ids = self.ids(4, self.length // 2)
            original = read_tensors(source)
            sides = []
            for device in (torch.device("cpu"), self.device):
                out, report = self.run(source, ids, device, schedule=schedule)
                far = [distance(w, original[key]) for key, w in decode(out).items()]
                sides.append((sum(each["error"] for each in report["modules"]), sum(far)))
            ratios = [ours / cpus for cpus, ours in zip(*sides, strict=True)]
            said = "{}, {}: output error {:.3f} and weight error {:.3f} times the CPU's"
            self.judge(all(abs(r - 1) < 0.05 for r in ratios), said.format(name, schedule, *ratios))

    def rates(self) -> None:
        for way, ours, bare in rates.copy_rates(self.device, 1 << (20 if self.tiny else 28)):
            print(f"copies {way}: {ours / 1e9:.1f} GB/s, beside a ceiling of {bare / 1e9:.1f}")
        for width in (128,) if self.tiny else (4096, 14336):
            ours, bare, error = rates.product_rates(self.device, 4 * self.length, width)
            said = f"{ours / 1e12:.3g} TFLOP/s, beside a ceiling of {bare / 1e12:.3g}"
            self.judge(error < 1e-4, f"Hessian of width {width}: {said}; error {error:.1e}")

    def speed(self) -> None:
        for name, blocks, rows in ((DENSE, 4, self.rows), (EXPERTS, 2, self.rows // 4)):
            source = self.model(name, blocks)
            ids = self.ids(rows, self.length)
            seconds = {schedule: self.time(name, source, ids, schedule) for schedule in AIMS}
            if name == DENSE:
                self.compare(source, ids, blocks, seconds)

    def time(self, name: str, source: Path, ids: torch.Tensor, schedule: str) -> float:
        """Seconds for a block."""
        _, report = self.run(source, ids, self.device, schedule=schedule)
        (ours,) = report["workers"]
        blocks = len(ours["traffic"])
        seconds = report["seconds"]["calibrate"] / blocks
        print(
            f"{name}, {schedule}, {len(ids)} x {self.length} tokens in micro-batches of "
            f"{report['batch_tokens']}: {seconds:.2f} s a block"
        )
        waited = ours["device_waited_share"]
        said = f"the device waited for {waited:.1%} of it, the first block's weights included"
        self.aim(waited < 0.05, said, "under 5%")
        for moved in ours["traffic"]:
            ways = (f"{size(moved[way])} {way.replace('_', ' ')}" for way in WAYS)
            print(f"  block {moved['block']} moved {', '.join(ways)}")
        if self.device.type == "cuda":
            pinned = f"{size(ours['pinned_bytes'])} pinned, for {size(ours['pinned_live_bytes'])}"
            said = f"{pinned} in use at most; {size(ours['pageable_bytes'])} left pageable"
            self.aim(not ours["pageable_bytes"], said, "none pageable")
        phases = self.run(source, ids, self.device, True, schedule=schedule)[1]["workers"][0]
        each = (f"{phase} {s / blocks:.2f}" for phase, s in phases["seconds"].items())
        print(f"  seconds a block, with each phase waited for: {', '.join(each)}")
        return seconds

    def compare(self, source: Path, ids: torch.Tensor, blocks: int, ours: dict[str, float]) -> None:
        if baseline.has_peer():
            whom = "llm-compressor"
            theirs = baseline.peer_seconds(source, ids, 4, self.group, self.device) / blocks
        else:
            whom = f"the baseline ({baseline.STAND_IN})"
            theirs = baseline.stand_in_seconds(source, ids, 4, self.group, self.device)
        print(f"{whom} takes {theirs:.2f} s a block")
        for schedule, aim in AIMS.items():
            ratio = theirs / ours[schedule]
            self.aim(ratio >= aim, f"{schedule} is {ratio:.2f} times as fast", f"{aim:g} times")

    def forward(self) -> None:
        found = rates.forwards(self.model(DENSE, 4), self.ids(4, self.length), self.device)
        gap = found.pop("gap")
        pinned = found.pop("pinned", None)
        times = ", ".join(f"{way} {seconds * 1000:.1f} ms" for way, seconds in found.items())
        self.judge(gap < 1e-3, f"a forward: {times}; logits differ by {gap:.1e}")
        if pinned is not None:
            self.aim(abs(pinned - 1) < 0.05, f"pinned {pinned:.3f} times the bytes asked for", "5%")

    def model(self, name: str, blocks: int) -> Path:
        folder = self.work / f"{name}-{blocks}"
        settings = SHAPES[name] | {"num_hidden_layers": blocks, "vocab_size": _VOCABULARY}
        if self.tiny:
            settings |= (
                _TINY | {"num_key_value_heads": 2} | (_TINY_EXPERTS if name == EXPERTS else {})
            )
        return folder if folder.exists() else save_shaped(folder, False, torch.bfloat16, **settings)

    def ids(self, rows: int, length: int) -> torch.Tensor:
        return torch.randint(
            _VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(0)
        )

    def run(
        self,
        source: Path,
        ids: torch.Tensor,
        device: torch.device,
        waiting: bool = False,
        **more: Any,
    ) -> tuple[Path, dict[str, Any]]:
        """With `waiting`, a phase ends when the device has done its work, not when it is queued."""
        charge = Timeline._charge
        out = self.work / f"out-{next(self._serial)}"

        def charge_when_done(timeline: Timeline) -> None:
            torch.cuda.current_stream(device).synchronize()
            charge(timeline)

        with ExitStack() as stack:
            stack.enter_context(mock.patch.object(worker, "local_device", lambda: device))
            if waiting and device.type == "cuda":
                stack.enter_context(mock.patch.object(Timeline, "_charge", charge_when_done))
            more |= {
                "samples": len(ids),
                "group_size": self.group,
                "workers": 1,
                "address": "local",
            }
            return out, quantize(source, out, ids.tolist(), quiet=True, **more)

    def judge(self, right: bool, text: str) -> None:
        self.wrong += not right
        print("right:" if right else "WRONG:", text, flush=True)

    def aim(self, met: bool, text: str, aim: str) -> None:
        if self.device.type == "cuda" and not self.tiny:
            text += f" (aim: {aim}; {'met' if met else 'MISSED'})"
        print(f"  {text}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--tiny", action="store_true", help="small shapes, to try the script")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    args = parser.parse_args()
    started = time.perf_counter()
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU; --device cpu --tiny runs without one")
    device = torch.device("cuda:0" if args.device == "cuda" else "cpu")
    print(
        torch.cuda.get_device_name() if args.device == "cuda" else "cpu", "torch", torch.__version__
    )
    with tempfile.TemporaryDirectory(prefix="shardline-check-") as work:
        check = Check(device, args.tiny, Path(work))
        for part in args.only:
            getattr(check, part)()
    print(f"{check.wrong} wrong, in {time.perf_counter() - started:.0f} s")
    sys.exit(bool(check.wrong))


if __name__ == "__main__":
    main()
