"""Has vLLM build a model and load a folder, and records which tensor of the file went where."""

import json
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model_loader
from vllm.utils.torch_utils import set_default_torch_dtype

from scripts.vllm_check.pretend import OnCpu, be_last_rank
from scripts.vllm_check.protocol import Request

_POISON_BYTE = 0xFF  # NaN in each type of float, and as an exponent scale


@dataclass
class Loaded:
    model: Any
    origins: dict[str, set[str]]  # for each parameter, the file's tensors that were written to it


class _Trace(TorchDispatchMode):
    """Follows the file's tensors through each view, cast and copy. vLLM's own list of what it
    loaded has neither the file's names nor the parts of a fused layer."""

    def __init__(self) -> None:
        super().__init__()
        self._origins: Any = weakref.WeakKeyDictionary()
        self._last_scalar: set[str] = set()

    def of(self, tensor: Tensor) -> set[str]:
        return self._origins.setdefault(tensor.untyped_storage(), set())

    def marked(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        for name, value in weights:
            own = value.clone()  # a file's tensors may share one storage
            self.of(own).clear()
            self.of(own).add(name)
            yield name, own

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        inputs = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        origins = set().union(*map(self.of, inputs))
        if func is torch.ops.aten._local_scalar_dense.default:  # scalars go by `fill_(x.item())`
            self._last_scalar = origins
        elif func is torch.ops.aten.fill_.Scalar:
            origins |= self._last_scalar
            self._last_scalar = set()
        for each in tree_leaves(result):
            if isinstance(each, Tensor):
                self.of(each).update(origins)
        return result


def load(folder: Path, request: Request) -> Loaded:
    """The model as the last rank holds it before vLLM repacks it for a kernel."""
    be_last_rank(request.tp)
    config = _engine_config(folder, request)
    model_config = config.model_config
    if request.draft:
        model_config = config.speculative_config.draft_model_config
        config = config.speculative_config.apply_draft_overrides(config)
    loader = get_model_loader(config.load_config)
    with set_current_vllm_config(config), set_default_torch_dtype(model_config.dtype):
        with OnCpu():
            model = loader.create_model(config, model_config)
        for name, parameter in model.named_parameters():
            # DeepSeek-V4's sinks are padded with -inf, which must stay.
            if not parameter.is_meta and not name.endswith("attn_sink"):
                parameter.data.view(-1).view(torch.uint8).fill_(_POISON_BYTE)
        trace = _Trace()
        read = loader.get_all_weights
        loader.get_all_weights = lambda *args: trace.marked(read(*args))
        with trace, torch.no_grad():
            loader.load_weights(model, model_config)
    held = model.state_dict(keep_vars=True)
    return Loaded(model, {name: trace.of(each) for name, each in held.items() if not each.is_meta})


def _engine_config(folder: Path, request: Request) -> Any:
    options: dict[str, Any] = {}
    if request.moe_backend:
        options["moe_backend"] = request.moe_backend
    if request.draft:
        options["speculative_config"] = {"method": "mtp", "num_speculative_tokens": 1}
    if "vision_config" in json.loads((folder / "config.json").read_text()):
        options["language_model_only"] = not request.towers
    return EngineArgs(
        model=str(folder),
        tensor_parallel_size=request.tp,
        enable_expert_parallel=request.expert_parallel,
        distributed_executor_backend="mp",
        skip_tokenizer_init=True,
        enforce_eager=True,
        max_model_len=128,
        max_num_batched_tokens=128,
        max_num_seqs=2,
        use_tqdm_on_load=False,
        **options,
    ).create_engine_config()
