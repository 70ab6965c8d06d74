"""Which blocks' inputs a sweep keeps, so that it holds about `√(2 * blocks)` and not all."""


def spans_of(blocks: range) -> list[range]:
    """Only each span's first input is kept; the others are computed again before its backward.

    A span is one block shorter than the one before it, as one more input is held meanwhile.
    """
    longest = next(
        count for count in range(len(blocks) + 1) if count * (count + 1) >= 2 * len(blocks)
    )
    spans: list[range] = []
    while blocks:
        spans.append(blocks[: longest - len(spans)])
        blocks = blocks[len(spans[-1]) :]
    return spans
