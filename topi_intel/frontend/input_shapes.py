"""Each input's shape, from what the model declares and what the user gives."""

import functools
import numbers
import operator
from collections.abc import Callable, Mapping, Sequence

from ..errors import Error
from ..ir import Shape, check_size
from ..shapes.symbolic import new_dimension
from ..support.text import declared_text, fits

InputShapes = Mapping[str, Sequence[int | None]]
Dimensions = Mapping[str, int]
# A declared size is a number, the name of an open dimension, or None for an open one without a name.
Declared = Sequence[int | str | None] | None


def resolve_shapes(
    declared: Mapping[str, Declared],
    given: InputShapes | None,
    dimensions: Dimensions | None = None,
    constants: Mapping[str, Shape] | None = None,
) -> dict[str, Shape]:
    """A batch that is not given is 1, unless no shape is given and more than the batch is open. The rest stays open.

    `constants` are the shapes of inputs whose values are given. They settle the dimensions that they name.
    """
    all_open = not given and any(not isinstance(size, int) for own in declared.values() for size in (own or ())[1:])
    original, declared = declared, _with_dimensions(declared, {} if dimensions is None else dimensions, constants or {})
    if given is not None and not isinstance(given, Mapping):
        raise Error(
            f"input_shapes must map an input's name to its shape, as in {{'input': (1, 3, 224, 224)}}: {given!r}"
        )
    dimension = functools.cache(new_dimension)
    shapes: dict[str, Shape] = {}
    named: dict[str, int | None] = {}
    for name, sizes in (given or {}).items():
        if name not in declared:
            known = ", ".join(map(repr, declared)) or "none"
            raise Error(f"a shape is given for {name!r}, which is no input of the model; its inputs are {known}")
        checked = _checked(name, sizes, original[name])
        for axis, own in enumerate(declared[name] or ()):
            if isinstance(own, int) and checked[axis] not in (None, own):
                label = _label(name, original[name], axis)
                raise Error(
                    f"{label!r} is {own} by dimensions or params, and {checked[axis]} in the shape given for {name!r}"
                )
            checked[axis] = own if isinstance(own, int) and own != original[name][axis] else checked[axis]  # type: ignore[index]
        shapes[name] = _opened(name, checked, declared[name], dimension)
        for size, own in zip(shapes[name], declared[name] or (), strict=False):
            if isinstance(own, str):
                # Exporters reuse one name, such as "?", for unrelated sizes. Then it tells nothing about other inputs.
                named[own] = size if named.get(own, size) == size else None
    for name, own_sizes in declared.items():
        if name not in shapes:
            shapes[name] = _opened(name, _completed(name, own_sizes, named, all_open), own_sizes, dimension)
        check_size(shapes[name], f"the input {name!r}")
    return {name: shapes[name] for name in declared}


def _label(name: str, declared: Declared, axis: int) -> str:
    """What an open dimension of an input is called."""
    own = declared[axis] if declared else None
    return own if isinstance(own, str) else f"{name}[{axis}]"


def _with_dimensions(
    declared: Mapping[str, Declared], dimensions: Dimensions, constants: Mapping[str, Shape]
) -> dict[str, Declared]:
    """The inputs that are not constants, with numbers for the dimensions that have one."""
    if not isinstance(dimensions, Mapping):
        raise Error(f"dimensions must map an open dimension's name to its size, as in {{'batch': 1}}: {dimensions!r}")
    labels = {
        (name, axis): _label(name, own, axis)
        for name, own in declared.items()
        for axis, size in enumerate(own or ())
        if not isinstance(size, int)
    }
    for label, size in dimensions.items():
        if label not in labels.values():
            names = ", ".join(map(repr, dict.fromkeys(labels.values()))) or "none"
            raise Error(f"a size is given for {label!r}, which is no open dimension of the model; it has {names}")
        if not isinstance(size, numbers.Integral) or isinstance(size, bool) or size < 0:
            raise Error(f"the size of {label!r} must be a whole number, 0 or more, not {size!r}")
    known = {label: constants[name][axis] for (name, axis), label in labels.items() if name in constants}
    known |= {label: int(size) for label, size in dimensions.items()}
    return {
        name: own
        and [known.get(labels[name, axis], size) if (name, axis) in labels else size for axis, size in enumerate(own)]
        for name, own in declared.items()
        if name not in constants
    }


def _opened(name: str, sizes: Sequence[int | None], declared: Declared, dimension: Callable[[str], int]) -> Shape:
    """With an open dimension for each None."""
    return tuple(dimension(_label(name, declared, axis)) if size is None else size for axis, size in enumerate(sizes))


def _checked(name: str, sizes: Sequence[int | None], declared: Declared) -> list[int | None]:
    try:
        shape = [None if size is None else operator.index(size) for size in sizes]
    except TypeError:
        raise Error(
            f"the shape given for {name!r} must be a sequence of whole numbers or None, not {sizes!r}"
        ) from None
    if any(size is not None and size < 0 for size in shape):
        raise Error(f"the shape given for {name!r} is {tuple(shape)}; give each size, with none negative, or None")
    if declared is not None and not fits(shape, declared):  # type: ignore[arg-type]
        raise Error(
            f"the shape given for {name!r} is {declared_text(shape)}, but the model's is {declared_text(declared)}; "
            "only its open dimensions can be chosen"
        )
    return shape


def _completed(name: str, declared: Declared, named: Mapping[str, int | None], all_open: bool) -> list[int | None]:
    if declared is None:
        raise Error(
            f"the input {name!r} has open dimensions: its shape is not declared. "
            f"Give it in input_shapes, or with --input-shape {name}=N,..."
        )
    sizes = [named.get(size) if isinstance(size, str) else size for size in declared]
    return [1, *sizes[1:]] if sizes and sizes[0] is None and not all_open else sizes
