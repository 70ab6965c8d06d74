"""Which matrices are quantized, and which stay dense."""

import difflib
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from torch import nn
from transformers.pytorch_utils import Conv1D

from orchestrator.survey import Survey
from workers.errors import InputError, some
from workers.model.expert_layout import ExpertLayout
from workers.model.experts import ExpertsSpec, find_experts
from workers.model.targets import BlockPlan, Projection

# vLLM joins these siblings into one layer, which can have only one scheme.
FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
_FUSED_LEAVES = {leaf for group in FUSED for leaf in group}
# A narrower matrix is a gate or a mixing table: nothing to save, and much to lose.
_MIN_ROWS, _MIN_COLUMNS = 8, 16


def matches(pattern: str, name: str) -> bool:
    """`re:` and a regular expression, or a name or glob that also covers all below it."""
    if pattern.startswith("re:"):
        return re.match(pattern[3:], name) is not None
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


class Targets:
    def __init__(self, survey: Survey, ignore: Iterable[str]) -> None:
        self._survey, self._layout = survey, survey.layout
        self._patterns = list(ignore)
        self._matched: set[str] = set()
        self._shared = {name for names in survey.layout.ties for name in names}
        self.shared_projections: list[str] = []
        self.dense_experts: list[ExpertLayout] = []
        self.blocks = [self._block(i, name) for i, name in enumerate(survey.behaviour.blocks)]
        self._refuse_idle_patterns()
        if not any(block.projections or block.experts for block in self.blocks):
            raise InputError("nothing is left to quantize: the blocks have no other Linear layer")

    def _block(self, index: int, name: str) -> BlockPlan:
        block = self._survey.model.get_submodule(name)
        specs = find_experts(block, name)
        self._refuse_unknown_forms(block, name, specs)
        routers = _routers(block, name, specs)
        linears = {n: m for n, m in block.named_modules(prefix=name) if isinstance(m, nn.Linear)}
        chosen = {n: self._projection(n, m) for n, m in linears.items() if n not in routers}
        _refuse_split_groups({n: projection is not None for n, projection in chosen.items()})
        projections = tuple(each for each in chosen.values() if each is not None)
        layouts = [ExpertLayout(spec, self._layout) for spec in specs]
        experts = [layout for layout in layouts if self._wants(layout)]
        self.dense_experts += [layout for layout in layouts if layout not in experts]
        replaced = dict.fromkeys(f"{projection.stem}.weight" for projection in projections)
        replaced |= dict.fromkeys(key for layout in experts for key in layout.keys)
        copied = tuple(key for key in self._survey.keys_of(name) if key not in replaced)
        quantized_specs = tuple(layout.spec for layout in experts)
        return BlockPlan(index, name, projections, quantized_specs, copied, tuple(replaced))

    def _projection(self, name: str, module: nn.Linear) -> Projection | None:
        key = self._layout.key_of(f"{name}.weight")
        stem = (key or name).removesuffix(".weight")
        rows, columns = module.weight.shape
        narrow = rows < _MIN_ROWS and name.rpartition(".")[2] not in _FUSED_LEAVES
        if self._ignores(name, stem) or narrow or columns < _MIN_COLUMNS:
            return None
        if f"{name}.weight" in self._shared:
            self.shared_projections.append(name)
            return None
        if key is None or stem == key:
            raise InputError(
                f"{name} is not stored as a matrix of its own, so no loader could read it "
                "quantized; leave it out with --ignore"
            )
        return Projection(name, stem, (rows, columns), self._layout.checkpoint.tensors[key].dtype)

    def _wants(self, layout: ExpertLayout) -> bool:
        spec = layout.spec
        if not self._patterns:
            return True
        ignored = {
            piece.stem: self._ignores(
                piece.stem, f"{spec.name}.{expert}.{piece.stem.split('.')[-1]}"
            )
            for leaf in spec.leaves
            for expert in range(spec.count)
            for piece in layout.pieces(leaf, expert)
        }
        if self._ignores(spec.name) or all(ignored.values()):
            return False
        if any(ignored.values()):
            raise InputError(
                f"the experts of {spec.name} are served as one layer, so all or none must be "
                f"ignored; the patterns cover only {some((s for s, i in ignored.items() if i), 2)}"
            )
        return True

    def _ignores(self, *names: str) -> bool:
        found = {p for p in self._patterns if any(matches(p, name) for name in names)}
        self._matched |= found
        return bool(found)

    def _refuse_unknown_forms(self, block: nn.Module, name: str, specs: list[ExpertsSpec]) -> None:
        known = {spec.name for spec in specs}
        for path, module in block.named_modules(prefix=name):
            if isinstance(module, Conv1D) and not self._ignores(path):
                raise InputError(
                    f"{path} is a Conv1D, which holds its matrix transposed; transformers loads "
                    "such layers wrongly once they are quantized"
                )
            stacked = any(p.ndim > 1 for p in module.parameters(recurse=False))
            if stacked and path not in known and not isinstance(module, nn.Linear):
                kind = f"{type(module).__name__} {path}".lower()
                if (
                    "expert" in kind
                    and not re.search("rout|gat(e|ing)", kind)
                    and not self._ignores(path)
                ):
                    raise InputError(
                        f"{path} keeps its experts in a form of its own, which no loader reads "
                        "quantized; --ignore it to quantize the rest"
                    )

    def _refuse_idle_patterns(self) -> None:
        idle = [pattern for pattern in self._patterns if pattern not in self._matched]
        if not idle:
            return
        names = [name for name, _ in self._survey.model.named_modules() if name]
        names += [key.rpartition(".")[0] for key in self._survey.checkpoint.tensors]
        for pattern in idle:
            if not any(matches(pattern, name) for name in names):
                words = re.sub(r"^re:|[^\w.]|^\.", "", pattern).strip(".")
                ending = [name for name in names if name.endswith(words)]
                near = ending[:3] or difflib.get_close_matches(words, set(names), 3, 0)
                raise InputError(
                    f"the ignore pattern {pattern!r} matches no module; the nearest names are "
                    f"{', '.join(dict.fromkeys(near))}. A regular expression starts with re:"
                )


def _routers(block: nn.Module, prefix: str, specs: list[ExpertsSpec]) -> set[str]:
    """The Linear layers that choose experts: beside them, and with one output for each."""
    counts = {spec.name: spec.count for spec in specs}
    for name, module in block.named_modules(prefix=prefix):
        if isinstance(module, nn.ModuleList | nn.ModuleDict) and name.endswith("experts"):
            counts[name] = len(module)
    found = set()
    for name, module in block.named_modules(prefix=prefix):
        for experts, count in counts.items():
            parent = experts.rpartition(".")[0]
            if not isinstance(module, nn.Linear) or name.startswith(f"{experts}."):
                continue
            path = name.removeprefix(f"{parent}.").split(".")
            beside = name.startswith(f"{parent}.")
            direct = len(path) == 1 and module.out_features == count
            if "router" in path or (beside and (direct or path[0] == "gate")):
                found.add(name)
    return found


def _refuse_split_groups(quantized: dict[str, bool]) -> None:
    for parent in dict.fromkeys(name.rpartition(".")[0] for name in quantized):
        for group in FUSED:
            members = [f"{parent}.{leaf}" for leaf in group if f"{parent}.{leaf}" in quantized]
            if len({quantized[name] for name in members}) > 1:
                dense = [name for name in members if not quantized[name]]
                raise InputError(
                    f"{', '.join(group)} are served as one layer, so all or none must be "
                    f"ignored; only {some(dense)} would stay dense"
                )
