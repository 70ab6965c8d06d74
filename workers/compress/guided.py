"""Guided rounding: GPTQ whose errors are also fed from row to row.

The model's loss is about `tr(Δᵀ H_O Δ H)`, where `H_O` says which output directions matter. With
`H_O = U D Uᵀ` by blocks of rows, block k is ordinary GPTQ on `W_k + Σ_{l<k} U_lkᵀ (W_l - Q_l)`.
`H_O` is kept in independent tiles, and the k-th blocks of all tiles are rounded in one call.

Shapes: h rows of a tile, K tiles, m rows, n columns, r rows of a block, T tokens.
"""

from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from workers.compress.factors import factorize
from workers.compress.grid import Quantized
from workers.compress.problem import MasksAndScales
from workers.compress.rounding import Gptq

TILE_ROWS = 1024
ROW_BLOCKS = 32  # in a tile
_SHRINKAGE = 2.0
_DAMPING = 0.001
_LEAST_WEIGHT = 0.05  # of a token, beside the median one
_LARGEST_SHARE = 128  # of a token in the Hessian's trace, beside the median one
_LONGEST_MOVE = 1.0  # of a row, beside the error that rounding alone would give it


@dataclass(frozen=True)
class OutputTile:
    """`Σ g gᵀ / ‖g‖` for some consecutive rows, where `g` is the gradient at a token's output."""

    sum_hh: Tensor
    tokens: int

    def shrunk(self) -> Tensor:
        """Return the sum, with its diagonal raised by about the correlations' sampling noise."""
        factor = self.sum_hh.clone()
        factor.diagonal().mul_(1 + _SHRINKAGE * (len(factor) / max(self.tokens, 1)) ** 0.5)
        return factor


def tile_bounds(rows: int, height: int) -> list[tuple[int, int]]:
    """A matrix's rows in even tiles of about this height."""
    count = max(1, round(rows / height))
    return list(pairwise(rows * at // count for at in range(count + 1)))


def token_weights(squares_T: Tensor, sizes_T: Tensor | None = None) -> Tensor | None:
    """What each token's input is multiplied by, given `‖g‖²` and `‖x‖²`. None if all `g` are zero.

    A token with massive activations would be nearly all of the Hessian. GPTQ would then wreck whole
    rows to be exact for it, which holds for no other token that takes its place.
    """
    reached = squares_T > 0
    if not reached.any():
        return None
    counts_T = (squares_T / squares_T[reached].median() + _LEAST_WEIGHT).sqrt_().mul_(reached)
    if sizes_T is not None and (usual := (counts_T * sizes_T)[reached].median()) > 0:
        counts_T.clamp_(max=_LARGEST_SHARE * usual / sizes_T)
    return counts_T.sqrt_()


def round_guided(
    gptq: Gptq,
    w_Bnm: Tensor,
    keep_Bnm: Tensor | None,
    fixed: MasksAndScales,
    tiles: list[OutputTile],
) -> tuple[list[Quantized], Tensor, Tensor]:
    """Do as `Gptq.round` does, for one matrix whose rows are those of the `tiles`."""
    (w_nm,) = w_Bnm
    # No block's loss is needed, and for NVFP4 it would take two more products.
    round_block = gptq.round_with_local_scales if gptq.settings.has_local_scales else gptq.round

    def rounded(target_mn: Tensor, rows: Tensor) -> Quantized:
        keep = None if keep_Bnm is None else keep_Bnm[:, :, rows]
        own = replace(fixed, keep_Bmn=None).part(rows=rows)
        (part,) = round_block(target_mn.T.contiguous()[None], keep, own)[0]
        return part

    states = [_Progress(same, w_nm) for same in _by_height(tiles)]
    parts = []
    solved = []
    for block in range(max(len(each.blocks) for each in states)):
        active = [each for each in states if block < len(each.blocks)]
        rows = torch.cat([each.order_Kh[:, each.blocks[block]].flatten() for each in active])
        targets = [each.target(block) for each in active]
        part = rounded(torch.cat([each.flatten(0, 1) for each in targets]), rows)
        results = part.dense().split([each.shape[:2].numel() for each in targets])
        for state, target_Krn, result in zip(active, targets, results, strict=True):
            state.settle(block, target_Krn, result.view_as(target_Krn))
        parts.append(part)
        solved.append(rows)
    quantized = Quantized.stack_rows(parts).rows(torch.cat(solved).argsort())
    del states, active, state, parts
    missed_Bnm = quantized.dense().T[None].sub_(w_Bnm)
    return [quantized], *gptq.energies(missed_Bnm, w_Bnm)


def _by_height(tiles: list[OutputTile]) -> list[dict[int, OutputTile]]:
    """The tiles of each height, by their first rows. A projection's have one height or two."""
    found: dict[int, dict[int, OutputTile]] = {}
    starts = accumulate((len(tile.sum_hh) for tile in tiles), initial=0)
    for tile, start in zip(tiles, starts, strict=False):
        found.setdefault(len(tile.sum_hh), {})[start] = tile
    return list(found.values())


class _Progress:
    """Tiles of one height. Their rows go by falling diagonal, and the first blocks are rounded."""

    def __init__(self, tiles: dict[int, OutputTile], w_nm: Tensor) -> None:
        factors = factorize(torch.stack([tile.shrunk() for tile in tiles.values()]), _DAMPING)
        unit_Khh = factors.unit_Bnn
        height = unit_Khh.shape[1]
        count = min(ROW_BLOCKS, height)
        bounds = pairwise(height * at // count for at in range(count + 1))
        self.blocks = [slice(*pair) for pair in bounds]
        orders = zip(tiles, factors.order_Bn, strict=True)
        self.order_Kh = torch.stack([start + order_h for start, order_h in orders])
        # Rows of one block are rounded at once, so none can make up for another.
        block_h = (torch.arange(1, height + 1, device=w_nm.device) * count - 1) // height
        self._feedback_Khh = torch.linalg.solve_triangular(
            unit_Khh * (block_h[:, None] == block_h), unit_Khh, upper=True, left=False
        )
        del factors, unit_Khh
        self._error_Khn = w_nm.T[self.order_Kh]  # holds w until a row is rounded, then w - q
        self._norm_Kh = self._error_Khn.norm(dim=2)
        self._missed_Kh = torch.zeros_like(self._norm_Kh)  # how far rounding was from its target

    def target(self, block: int) -> Tensor:
        """The rows as `[K, r, n]`, moved to make up for earlier ones' errors, but only so far.

        A row that few tokens use seems free to take any error, which ruins it for other text.
        """
        rows = self.blocks[block]
        earlier = slice(rows.start)
        move_Krn = self._feedback_Khh[:, earlier, rows].mT @ self._error_Khn[:, earlier]
        usual_K1 = self._missed_Kh[:, earlier].sum(1, True) / self._norm_Kh[:, earlier].sum(1, True)
        room_Kr = _LONGEST_MOVE * usual_K1 * self._norm_Kh[:, rows] / move_Krn.norm(dim=2)
        share_Kr1 = room_Kr.nan_to_num_(0).clamp_(max=1)[..., None]
        return torch.addcmul(self._error_Khn[:, rows], move_Krn, share_Kr1, out=move_Krn)

    def settle(self, block: int, target_Krn: Tensor, rounded_Krn: Tensor) -> None:
        rows = self.blocks[block]
        self._missed_Kh[:, rows] = (target_Krn - rounded_Krn).norm(dim=2)
        self._error_Khn[:, rows].sub_(rounded_Krn)
