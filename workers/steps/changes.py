"""A block's compressed weights and input roundings so far, swapped in for a forward."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from workers.compress.inputs import Rounding
from workers.model.folds import swapped


class Changes:
    def __init__(self, model: nn.Module) -> None:
        self.contexts: list[Callable[[], AbstractContextManager[None]]] = []  # around each forward
        self._model = model
        self._values: dict[nn.Parameter, Tensor] = {}
        self._roundings: dict[nn.Module, Rounding] = {}
        self._last: tuple[Tensor, int, Rounding, Tensor] | None = None

    def set_parameter(self, name: str, value: Tensor) -> None:
        parameter = self._model.get_parameter(name)
        self._values[parameter] = value.to(parameter)

    def set_rounded(self, name: str, weight: Tensor, inputs: Rounding | None) -> None:
        """A projection's rounded weight, and the rounding of its input."""
        self.set_parameter(f"{name}.weight", weight)
        if inputs is not None:
            self._roundings[self._model.get_submodule(name)] = inputs

    @contextmanager
    def applied(
        self, trained: Iterable[nn.Parameter] = (), with_noise: bool = False
    ) -> Iterator[None]:
        """Within this the block runs as the compressed model's, and `trained` take gradients.

        Inputs whose rounding `is_noise` are rounded only `with_noise`.
        """
        with ExitStack() as stack:
            stack.enter_context(swapped(self._values))
            for parameter in trained:
                stack.callback(parameter.requires_grad_().requires_grad_, False)
            for module, rounding in self._roundings.items():
                if with_noise or not rounding.inputs.is_noise:
                    hook = module.register_forward_pre_hook(self._round, with_kwargs=True)
                    stack.enter_context(hook)
            for context in self.contexts:
                stack.enter_context(context())
            stack.callback(setattr, self, "_last", None)
            yield

    def _round(self, module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """Round a projection's input, once for all that share that input and its rounding."""
        x = (*args, *kwargs.values())[0]
        rounding = self._roundings[module]
        last = self._last
        if last is None or last[0] is not x or last[1] != x._version or last[2] is not rounding:
            self._last = last = (x, x._version, rounding, rounding(x))
        return tree_map_only(Tensor, lambda each: last[3] if each is x else each, (args, kwargs))
