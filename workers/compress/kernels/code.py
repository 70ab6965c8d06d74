"""The kernels. Weights are transposed, so neighbouring threads take neighbouring rows.

A grid is given by `low` and `high`, and for floats by `MANTISSA` bits and the least `normal` value.
"""

import triton
import triton.language as tl


@triton.jit
def _snap(
    x: tl.tensor, low: tl.tensor, high: tl.tensor, normal: tl.tensor, MANTISSA: tl.constexpr
) -> tl.tensor:
    """Adding a number whose last place is the grid's spacing rounds, with ties to even.

    This needs no FP8 type, which sm_80 lacks.
    """
    x = tl.minimum(tl.maximum(x, low), high)
    if MANTISSA == 0:
        shift = tl.full(x.shape, 12582912.0, tl.float32)
    else:
        power = (x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        shift = tl.maximum(power, normal) * (12582912.0 / (1 << MANTISSA))
    return (x + shift) - shift


@triton.jit
def round_panel(
    target: tl.tensor,
    error: tl.tensor,
    feedback: tl.tensor,
    scale: tl.tensor,
    zero: tl.tensor,
    keep: tl.tensor,
    steps: tl.tensor,
    columns: int,
    rows: int,
    error_stride: int,
    low: float,
    high: float,
    normal: float,
    MANTISSA: tl.constexpr,
    ZERO: tl.constexpr,
    KEEP: tl.constexpr,
    PANEL: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A program takes some rows of one matrix through the panel, which stays in registers."""
    matrix = tl.program_id(1).to(tl.int64)
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    column = tl.arange(0, PANEL)
    real = row < rows
    first = matrix * columns * rows + row
    tile = first[None, :] + column[:, None] * rows
    inside = real[None, :] & (column < columns)[:, None]
    aims = tl.load(target + tile, inside, 0.0)
    for j in range(columns):
        at = first + j * rows
        error_at = matrix * error_stride + j * rows + row
        aim = tl.sum(tl.where(column[:, None] == j, aims, 0.0), 0)
        size = tl.load(scale + at, real, 1.0)
        offset = tl.load(zero + at, real, 0.0) if ZERO else 0.0
        step = _snap(tl.div_rn(aim, size), low - offset, high - offset, normal, MANTISSA)
        if KEEP:
            step *= tl.load(keep + at, real, 0.0)
        miss = tl.load(error + error_at, real, 0.0) - step * size
        tl.debug_barrier()  # several threads have read the value that one of them now replaces
        tl.store(steps + at, step, real)
        tl.store(error + error_at, miss, real)
        later = (column > j) & (column < columns)
        share = tl.load(feedback + (matrix * columns + column) * columns + j, later, 0.0)
        aims += share[:, None] * miss[None, :]
    tl.store(target + tile, aims, inside)


@triton.jit
def score(
    weight: tl.tensor,
    importance: tl.tensor,
    scale: tl.tensor,
    zero: tl.tensor,
    loss: tl.tensor,
    candidates: int,
    groups: int,
    width: int,
    rows: int,
    low: float,
    high: float,
    normal: float,
    MANTISSA: tl.constexpr,
    ZERO: tl.constexpr,
    CANDIDATES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A program scores every candidate for some rows of one group, reading each weight once."""
    tiles = tl.cdiv(rows, ROWS)
    group = (tl.program_id(0) // tiles).to(tl.int64)
    row = (tl.program_id(0) % tiles) * ROWS + tl.arange(0, ROWS)
    candidate = tl.arange(0, CANDIDATES)
    real = row < rows
    tile = (candidate[:, None].to(tl.int64) * groups + group) * rows + row[None, :]
    inside = (candidate < candidates)[:, None] & real[None, :]
    size = tl.load(scale + tile, inside, 1.0)
    inverse = tl.div_rn(tl.full(size.shape, 1.0, tl.float32), size)
    offset = tl.load(zero + tile, inside, 0.0) if ZERO else 0.0
    total = tl.zeros(size.shape, tl.float32)
    for j in range(width):
        x = tl.load(weight + (group * width + j) * rows + row, real, 0.0)[None, :] * inverse
        miss = x - _snap(x, low - offset, high - offset, normal, MANTISSA)
        total += tl.load(importance + group * width + j) * (miss * miss)
    tl.store(loss + tile, total * size * size, inside)
