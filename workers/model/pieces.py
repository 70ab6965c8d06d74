"""The matrices of a checkpoint that make up one matrix of the model."""

from dataclasses import dataclass

from workers.model.layout import Layout


@dataclass(frozen=True)
class Piece:
    """One matrix of an export: these rows of a fused matrix."""

    stem: str
    rows: slice


def stored_stems(layout: Layout, module: str) -> list[str]:
    """The stems of a Linear layer's matrix, or of the equal ones that loading joins into it.

    Empty if the checkpoint has it in any other form.
    """
    origin = layout.origins.get(f"{module}.weight")
    if origin is None or not all(key.endswith(".weight") for key in origin.keys):
        return []
    keys = origin.keys[:1] if origin.converter is None else joined_keys(layout, f"{module}.weight")
    return [key.removesuffix(".weight") for key in keys]


def joined_keys(layout: Layout, name: str) -> list[str]:
    """The tensors of one shape whose rows follow each other in this matrix or stack, if any do."""
    origin = layout.origins[name]
    steps = [(type(step).__name__, getattr(step, "dim", None)) for step in origin.operations]
    if steps != [("Concatenate", len(layout.shapes[name]) - 2)]:
        return []
    parts = [origin.by_pattern.get(pattern, []) for pattern in origin.converter.source_patterns]
    shapes = {layout.checkpoint.tensors[key].shape for key in origin.keys}
    is_even = len(shapes) == 1 and all(len(keys) == 1 for keys in parts)
    return [keys[0] for keys in parts] if is_even else []


def equal_pieces(stems: list[str], rows: int) -> list[Piece]:
    height = rows // len(stems)
    return [Piece(stem, slice(at * height, (at + 1) * height)) for at, stem in enumerate(stems)]
