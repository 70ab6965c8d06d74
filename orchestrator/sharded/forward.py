"""The driver's side of a forward: micro-batches that follow each other round the owners."""

from typing import Any

from orchestrator.data.batches import default_batch_tokens
from orchestrator.sharded.owners import Owners
from orchestrator.sharded.splitting import Inputs, Splitter, shape_of, split
from workers.errors import InputError
from workers.owner.role import Owner
from workers.runtime.call import Call

_UNSUPPORTED = ("use_cache", "past_key_values", "output_attentions", "output_router_logits")
_SMALLEST_SHARE = 8  # of the usual micro-batch; with fewer tokens a device would mostly wait


def forward(owners: Owners, splitter: Splitter, inputs: Inputs, batch_tokens: int | None) -> Any:
    if asked := [name for name in _UNSUPPORTED if inputs.get(name, False) is not False]:
        raise InputError(f"a sharded forward cannot give {' or '.join(asked)}")
    count = _micro_batches(owners, inputs, batch_tokens)
    join = splitter.joiner(inputs) if count > 1 else None
    if count > 1 and join is None and batch_tokens is not None:
        raise InputError(
            f"batch_tokens cannot cut up this call of {type(owners.model_info.model).__name__}, "
            f"with {', '.join(inputs)}: its rows would not give the same when run apart"
        )
    parts = [inputs] if join is None else split(inputs, count)
    with owners.feeding(parts) as tag:
        outputs = owners.ask_all(Call(Owner.forward, tag, len(parts)))[owners.head]
    return outputs[0] if join is None else join(parts, outputs)


def _micro_batches(owners: Owners, inputs: Inputs, batch_tokens: int | None) -> int:
    rows, length = shape_of(inputs)
    if batch_tokens is not None:
        return -(-rows // max(1, batch_tokens // max(1, length)))
    usual = default_batch_tokens(owners.pool.device)
    # The ring is full with one for each owner, and with two it fills and drains sooner.
    wanted = max(2 * owners.pool.size, rows * length // usual)
    count = min(rows, wanted, rows * length * _SMALLEST_SHARE // usual)
    if count < 2 or owners.pool.size == 1:
        return 1
    # The twin knows nothing of a user's hooks, which may well expect the whole batch.
    return 1 if any(owners.ask_all(Call(Owner.runs_users_code)).values()) else count
