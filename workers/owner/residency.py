"""What an owner keeps on its device while it generates, when every block runs for every token."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from torch import Tensor, nn

from workers.errors import InputError
from workers.model.experts import ExpertsSpec
from workers.owner.edits import Edits
from workers.owner.model import PREFETCHED, OwnedModel, nbytes_of
from workers.owner.stacks import ExpertStacks, StreamedExperts, stack_infos


class Residency:
    """A token needs all of a block but only a few of its experts, so those give way first.

    Experts that would otherwise load with their block get a stand-in that streams them.
    """

    def __init__(self, model: OwnedModel, edits: Edits, budget: int) -> None:
        self._model = model
        self._edits = edits
        self._budget = budget
        self._stand_ins: dict[str, StreamedExperts] = {}

    @contextmanager
    def held(self) -> Iterator[list[int]]:
        """Gives the blocks that are left out, and so have to load for every token."""
        model = self._model
        blocks = [model.blocks[index] for index in model.owned]
        wanted = list(dict.fromkeys([*self._ends(), *blocks]))
        streamed = [experts for index in model.owned for experts in model.streamed(index)]

        def spare() -> int:
            largest = max((each.batches[0].nbytes for each in streamed), default=0)
            return self._budget - (1 + PREFETCHED) * largest

        with ExitStack() as stack:
            for index in reversed(model.owned):
                if nbytes_of(wanted) > spare():
                    for experts in self._streamable(index):
                        stack.enter_context(self._standing_in(index, experts))
                        streamed.append(experts)
            room = spare()
            if nbytes_of(wanted) > room:  # one block runs while the next loads
                room -= 2 * max((nbytes_of([block]) for block in blocks), default=0)
            held: list[nn.Module] = []
            for module in wanted:
                if nbytes_of([*held, module]) <= room:
                    held.append(module)
            stack.callback(model.lookahead.clear)
            model.lookahead.expect(held)
            for module in held:
                stack.enter_context(model.lookahead.holding(module))
            yield [index for index in model.owned if model.blocks[index] not in held]

    def _ends(self) -> list[nn.Module]:
        """The large modules outside the blocks that this owner runs for every token."""
        model = self._model
        ends = [model.module.get_output_embeddings()] if model.has_head else []
        if model.owned.start == 0:
            ends += [each for each in model.module.modules() if isinstance(each, nn.Embedding)]
        inside = {each for block in model.blocks for each in block.modules()}
        return [each for each in ends if each is not None and each not in inside]

    def _streamable(self, index: int) -> list[StreamedExperts]:
        """None where a user's code may read the stacks, or they are no longer as in the source."""
        if index in self._edits.with_users_code:
            return []
        found = []
        for spec, infos in self._model.whole_experts[index].items():
            module = self._model.module.get_submodule(spec.name)
            if infos == stack_infos(spec, module):
                with suppress(InputError):  # if the checkpoint cannot be read by the expert
                    found.append(self._stand_in(spec, module))
        return found

    def _stand_in(self, spec: ExpertsSpec, module: nn.Module) -> StreamedExperts:
        if spec.name not in self._stand_ins:
            stacks = ExpertStacks(spec, self._model.layout, module, {})
            blank = object.__new__(type(module))
            nn.Module.__init__(blank)
            blank._parameters.update(dict.fromkeys(spec.leaves))
            self._stand_ins[spec.name] = self._model.stream(blank, stacks)
        return self._stand_ins[spec.name]

    @contextmanager
    def _standing_in(self, index: int, experts: StreamedExperts) -> Iterator[None]:
        model = self._model
        path = experts.spec.name
        module = model.module.get_submodule(path)
        stand_in = experts.module
        settings = {k: v for k, v in vars(module).items() if k[0] != "_" and k != "forward"}
        vars(stand_in).update(settings, _modules=module._modules, _buffers=module._buffers)
        try:
            for leaf, parameter in module._parameters.items():
                name = f"{path}.{leaf}"
                if leaf not in experts.spec.leaves:
                    vars(stand_in)[leaf] = None if parameter is None else self._on_device(name)
                elif name in self._edits.touched[index]:
                    experts.stacks.keep(leaf, model.value(name))
            model.module.set_submodule(path, stand_in)
            yield
        finally:
            model.module.set_submodule(path, module)
            experts.stacks.drop()
            for leaf in module._parameters:
                vars(stand_in).pop(leaf, None)

    def _on_device(self, name: str) -> Tensor:
        return self._model.value(name).to(self._model.device, copy=True)
