"""Text for a terminal. Names come from users' models, so nothing in them may act on it."""

from __future__ import annotations

from collections.abc import Sequence


def printable(text: str) -> str:
    """The text on one line, with control characters spelt out."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def shape_text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def table(header: Sequence[str], rows: Sequence[Sequence[object]], align: str = "") -> str:
    """Plain columns. `align` has `<` or `>` for each column; those that it leaves out are set left."""
    lines = [[printable(str(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    formats = [f"{side}{width}" for side, width in zip(align.ljust(len(widths), "<"), widths, strict=True)]
    return "\n".join("  ".join(map(format, line, formats)).rstrip() for line in lines)


def fits(shape: Sequence[int], declared: Sequence[object]) -> bool:
    """Whether a shape has the declared rank and sizes. A declared size that is no number is open."""
    pairs = zip(shape, declared, strict=True)
    return len(shape) == len(declared) and all(size == own for size, own in pairs if isinstance(own, int))


def axes_advice(shape: Sequence[int], declared: Sequence[object]) -> str | None:
    """How to give an array the declared shape, if only its axes are in another order, or it lacks the batch."""
    batched = len(shape) + 1 == len(declared)
    shape, prefix = ((1, *shape), "array[None]") if batched else (shape, "array")
    if batched and fits(shape, declared):
        return f"it lacks the batch axis: pass {prefix}"
    rank = len(shape)
    for where, order in (("last", (0, rank - 1, *range(1, rank - 1))), ("first", (0, *range(2, rank), 1))):
        if rank > 2 and fits([shape[axis] for axis in order], declared):
            return f"its channels seem to come {where}: pass {prefix}.transpose{order}"
    return None


def declared_text(declared: Sequence[object] | None) -> str:
    """A shape as a model declares it, with its open dimensions."""
    if declared is None:
        return "not declared"
    return f"({', '.join('?' if size is None else str(size) for size in declared)})"
