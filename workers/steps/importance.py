"""How much each token counts where no gradient says so."""

import torch
from torch import Tensor

_MASSIVE = 10  # times the usual size of a token in its row


def importance(residual: Tensor, before_cut: bool) -> Tensor:
    """How much an error in what is added to the residual stream counts at each token.

    The stream is normalized before it is read, so the error counts against its size. A token with
    massive activations is an attention sink, whose error shifts every token of its row alike. Later
    blocks cancel that shift, but not from behind a cut, so there it counts for the whole row.
    """
    weights = residual.square().mean(-1, keepdim=True).add_(1e-6).rsqrt_()
    if not before_cut:
        return weights
    usual = weights.log().mean(-2, keepdim=True).exp_()
    raised = torch.minimum(weights * weights.shape[-2] ** 0.5, usual)
    return torch.where(weights * _MASSIVE < usual, raised, weights)
