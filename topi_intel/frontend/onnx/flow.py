"""Cuts the operators that an import emits into parts, wherever the host must read, branch or loop.

Converters go on using the values of earlier parts. `program` finds those that cross a cut, and gives each a slot.
"""

import contextlib
import math
from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tvm
from tvm import ir, relax

from ...errors import Error
from ...ir import KEEPS_TYPES, Shape, collect, dtype_of, static_shape, variables
from ...runtime.plan import Assign, Branch, Copy, Draw, Loop, Port, Read, View
from ...runtime.steps import every_step
from ...shapes import sizes
from ...shapes.sizes import Need, Symbol, detached, is_open
from ...shapes.symbolic import relax_shape
from ..network import Signature
from ..program import Part, Program
from .openness import Openness
from .state import Cache

Turn = Callable[[int, list[relax.Var]], tuple[int, Sequence[relax.Expr], Sequence[relax.Expr]]]
"""From the turn's number and the carried tensors to: a size that is 0 to stop, their successors, and those to stack."""


@dataclass(eq=False)
class _Draft:
    """A part that later ones may yet ask for results."""

    bindings: Sequence[relax.Binding] = ()
    symbols: Sequence[Symbol] = ()
    results: list[tuple[relax.Expr, int]] = field(default_factory=list)
    needs: list[Need] = field(default_factory=list)


def _nbytes(shape: Sequence[int], dtype: str) -> int:
    return detached(math.prod(shape) * np.dtype(dtype).itemsize)


def _assign(pairs: Sequence[tuple[int, int]]) -> list[Assign]:
    """For symbols and their values."""
    return [Assign(tuple(str(name) for name, _ in pairs), tuple(detached(x) for _, x in pairs))] * bool(pairs)


def function_of(params: Sequence[relax.Var], bindings: Sequence[relax.Binding], results: Sequence[relax.Expr]) -> Any:
    """A `main` that returns a tensor or a flat tuple."""
    builder = relax.BlockBuilder()
    builder.begin_scope(params)
    returned = results[0] if len(results) == 1 else relax.Tuple(results)
    body = builder.normalize(relax.SeqExpr([relax.BindingBlock(bindings)], returned))
    builder.end_scope()
    return relax.Function(params, body).with_attr("global_symbol", "main")


class Flow:
    """The steps of one import."""

    def __init__(self, builder: relax.BlockBuilder, openness: Openness) -> None:
        self.builder, self.openness = builder, openness
        self.origins: dict[relax.Expr, Any] = {}
        """For a few whole numbers that a run computes, the node that does."""
        self.caches: dict[relax.Expr, Cache] = {}
        """Those that may grow in place, by the value that the model knows each as."""
        self._steps: list[Any] = []
        self._draft = _Draft()
        self._slots: dict[relax.Expr, int] = {}
        self._slot_sizes: list[int] = []
        self._homes: dict[relax.Var, _Draft] = {}
        self._remembered: dict[Hashable, Any] = {}
        # The builder's `with` blocks are not used: on an error they raise another one, and stay the current builder.
        builder._begin_binding_block()

    def parameter(self, name: str, shape: Shape, dtype: str) -> relax.Var:
        """An input of the model."""
        return self._variable(self._slot(_nbytes(shape, dtype)), shape, dtype, name)

    def once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        """What `make` gave for this key earlier in the same run, or gives now."""
        if key not in self._remembered:
            self._remembered[key] = make()
        return self._remembered[key]

    def read(self, tensor: relax.Expr, name: str, signed: bool = True) -> list[int]:
        """A small tensor's whole numbers or flags, as open sizes. The host waits for them."""

        def read() -> list[int]:
            openness, count, dtype = self.openness, math.prod(static_shape(tensor)), dtype_of(tensor)
            view = self._view(tensor)
            self._cut()
            symbols = [openness.symbol(f"{name}[{index}]" if count > 1 else name) for index in range(count)]
            self._steps.append(Read(view, dtype, tuple(map(str, symbols))))
            if not signed or not dtype.startswith("int"):
                return [*map(openness.solved, symbols)]
            pairs = [(openness.solved(each), openness.solved(openness.negative_part(each))) for each in symbols]
            openness.signed |= {above - below: (above, below) for above, below in pairs if is_open(below)}
            return [above - below for above, below in pairs]

        return list(self.once(("read", tensor), read))

    def count(self, tensor: relax.Expr, name: str) -> int:
        """As `read`, for one number that cannot be negative."""
        return self.read(tensor, name, signed=False)[0]

    def named(self, size: int, name: str) -> int:
        """A long formula as one symbol, which keeps the shapes that follow from it plain. It costs no wait."""

        def assign() -> int:
            self._steps += _assign([(symbol := self.openness.symbol(name), size)])
            return self.openness.solved(symbol)

        return size if not is_open(size) or sizes.as_symbol(size) else self.once(("named", size), assign)

    def seeds(self, name: str, count: int, seed: int | None) -> list[int]:
        """Sizes that are new random numbers each time that a run comes here."""
        symbols = [self.openness.symbol(f"{name}[{index}]") for index in range(count)]
        self._steps.append(Draw(tuple(map(str, symbols)), seed))
        return symbols

    def branch(
        self, key: Hashable, names: Sequence[str], condition: int, arms: Sequence[Callable[[], list[Any]]]
    ) -> list[relax.Var]:
        """The results of the first arm, or where `condition` is 0, of the second.

        If they cannot be merged, as tensors of two ranks cannot, the guess `key` is refuted.
        """
        self._cut()
        openness, steps, results, lasts = self.openness, [], [], []
        for index, arm in enumerate(arms):
            with self._inside((key, index)) as own:
                results.append(arm())
                lasts.append(self._draft)
            steps.append(own)
        kinds = [[(x.ty.ndim, dtype_of(x)) if _is_tensor(x) else None for x in each] for each in results]
        if kinds[0] != kinds[1] or None in kinds[0]:
            openness.refute([key])
        merged: dict[tuple[int, ...], int] = {}

        def size(pair: tuple[int, ...], name: str) -> int:
            for candidate in (each for each in pair if pair not in merged and openness.knows(each)):
                if all(self._within((key, index), candidate) == own for index, own in enumerate(pair)):
                    return candidate
            return merged[pair] if pair in merged else merged.setdefault(pair, openness.symbol(name))

        outputs = []
        for name, both in zip(names, zip(*results, strict=True), strict=True):
            pairs = zip(*map(static_shape, both), strict=True)
            shape, dtype = [size(pair, f"{name}[{axis}]") for axis, pair in enumerate(pairs)], dtype_of(both[0])
            outputs.append(self._variable(slot := self._slot(_nbytes(shape, dtype)), shape, dtype))
            for last, result in zip(lasts, both, strict=True):
                last.results.append((result, slot))
        for index, own in enumerate(steps):
            own += _assign([(symbol, pair[index]) for pair, symbol in merged.items()])
        self._steps.append(Branch(detached(condition), *map(tuple, steps)))
        return outputs

    def loop(
        self,
        name: str,
        initial: Sequence[relax.Expr],
        most: int | None,
        start: int,
        turn: Turn,
        joined: Container[int] = (),
    ) -> list[Any]:
        """At most `most` turns, and none if `start` is 0. Returns the carried tensors, and then the stacked ones.

        A carried tensor is taken to keep its shape, until that guess is refuted axis by axis. The items whose numbers
        are in `joined` once the turn has been built are put end to end along their first axis, and get no new one.
        """
        openness, key = self.openness, self.openness.key(name)
        first, shapes, dtypes = self._draft, [[*static_shape(x)] for x in initial], [*map(dtype_of, initial)]
        axes = [(index, axis) for index, shape in enumerate(shapes) for axis in range(len(shape))]
        self._cut()
        with self._inside(key) as body:
            number, going = openness.symbol(f"{name} turn"), openness.symbol(f"{name} goes on")
            entry, varying = [(number, 0), (going, start)], [at for at in axes if openness.is_refuted((key, *at))]
            for index, axis in varying:
                entry.append((openness.symbol(f"{name} value {index}[{axis}]"), shapes[index][axis]))
                shapes[index][axis] = entry[-1][0]
            slots = [self._slot(_nbytes(*each)) for each in zip(shapes, dtypes, strict=True)]
            first.results += zip(initial, slots, strict=True)
            again, carried, items = turn(openness.solved(number), [*map(self._variable, slots, shapes, dtypes)])
            if [(x.ty.ndim, dtype_of(x)) for x in carried] != [(x.ty.ndim, dtype_of(x)) for x in initial]:
                raise Error("a value that it carries changes its rank or its type from one turn to the next")
            ends = {(index, axis): static_shape(carried[index])[axis] for index, axis in axes}
            changing = (at for at in axes if openness.solved(ends[at]) != openness.solved(shapes[at[0]][at[1]]))
            if wrong := [(key, *at) for at in changing if at not in varying]:
                openness.refute(wrong)
            successors = [(number, number + 1), (going, again), *((shapes[n][a], ends[n, a]) for n, a in varying)]
            inner = set(openness.dimensions) - set(first.symbols)
            for index, item in enumerate(items):
                shapes.append([number, *static_shape(item)])
                if index in joined:
                    shapes[-1][:2] = [filled := openness.symbol(f"{name} stack {index}[0]")]
                    entry.append((filled, 0))
                    successors.append((filled, filled + static_shape(item)[0]))
                for axis, size in enumerate(shapes[-1][1:], 1):
                    if inner.intersection(sizes.symbols_of(size)):
                        shapes[-1][axis] = last = openness.symbol(f"{name} stack {index}[{axis}]")
                        entry.append((last, 0))
                        successors.append((last, size))
                        message = f"the loop {name!r} stacks results whose shapes differ"
                        openness.require(Need((size - last) * sizes.smaller(number, 1), 0, 0, message))
                dtypes.append(dtype_of(item))
                slots.append(self._slot(_nbytes(shapes[-1], dtypes[-1])))
            # Results go to slots of their own first, since one carried tensor may be another's successor.
            views = [self._view(each, fresh=True) for each in (*carried, *items)]
        for index, (view, slot) in enumerate(zip(views, slots, strict=True)):
            if index < len(carried):
                offset = 0
            elif index - len(carried) in joined:
                offset = _nbytes([shapes[index][0], *static_shape(items[index - len(carried)])[1:]], dtypes[index])
            else:
                offset = detached(number) * view.size
            body.append(Copy(view, View(slot, offset, view.size)))
        condition = going if most is None else sizes.smaller(going, sizes.larger(most - number, 0))
        self._steps += [*_assign(entry), Loop(detached(condition), (*body, *_assign(successors)))]
        # The symbols of the body change with each turn. What follows the loop gets symbols that stay.
        counted = most is not None and not is_open(start, again) and start and again
        finals = {number: sizes.larger(most, 0)} if most is not None and counted else {}
        new = {x: openness.symbol(str(x)) for x, _ in entry if x not in finals and any(x in each for each in shapes)}
        self._steps += _assign([(symbol, old) for old, symbol in new.items()])
        return [*map(self._variable, slots, ([(finals | new).get(x, x) for x in each] for each in shapes), dtypes)]

    def _within(self, key: Hashable, size: int) -> int:
        with self.openness.inside(key):
            return self.openness.solved(size)

    def _slot(self, size: int) -> int:
        self._slot_sizes.append(size)
        return len(self._slot_sizes) - 1

    def _variable(self, slot: int, shape: Sequence[int], dtype: str, name: str = "value") -> relax.Var:
        variable = relax.Var(name, relax.TensorType(relax_shape([*map(self.openness.solved, shape)]), dtype))
        self._slots[variable] = slot
        return variable

    def _view(self, value: relax.Expr, fresh: bool = False) -> View:
        """Where steps find a value."""
        size = _nbytes(static_shape(value), dtype_of(value))
        if not fresh and value in self._slots:
            return View(self._slots[value], 0, size)
        slot = self._slot(size)
        (self._draft if fresh else self._homes.get(value, self._draft)).results.append((value, slot))
        if not fresh and isinstance(value, relax.Var):
            self._slots[value] = slot
        return View(slot, 0, size)

    def _cut(self) -> None:
        draft, self._draft = self._draft, _Draft()
        draft.bindings, draft.symbols = list(self.builder._end_block().bindings), list(self.openness.dimensions)
        self._homes |= {binding.var: draft for binding in draft.bindings}
        self._steps.append(draft)
        self.builder._begin_binding_block()

    def _close(self) -> None:
        """End the current graph. Each need is tested as soon as its sizes are known, before any kernel relies on it."""
        self._cut()
        drafts = [(step, set(step.symbols)) for step in self._steps if isinstance(step, _Draft)]
        for need in self.openness.needs:
            symbols = sizes.symbols_of(need.size, need.low or 0, need.high or 0)
            if (draft := next((each for each, known in drafts if known.issuperset(symbols)), None)) is not None:
                draft.needs.append(need.detached())

    @contextlib.contextmanager
    def _inside(self, key: Hashable) -> Iterator[list[Any]]:
        outer = self._steps, self._remembered
        self._steps, self._remembered = [], dict(self._remembered)
        try:
            with self.openness.inside(key):
                yield self._steps
                self._close()
        finally:
            self._steps, self._remembered = outer

    @property
    def is_straight(self) -> bool:
        """Whether the model so far is one list of operators."""
        return not self._steps

    def function(self, parameters: Sequence[relax.Var], results: Sequence[relax.Expr]) -> tvm.IRModule:
        """The whole of a straight model."""
        self._cut()
        self.builder.add_func(function_of(parameters, self._steps[0].bindings, results), "main")
        return self.builder.get()

    def program(self, *ports: Sequence[tuple[Signature, relax.Expr]]) -> Program:
        """The whole of any other model, given its inputs and its outputs."""
        inputs, outputs = (
            tuple(
                Port(each.name, tuple(map(detached, static_shape(x))), each.dtype, dtype_of(x), self._view(x))
                for each, x in group
            )
            for group in ports
        )
        self._close()
        drafts = [step for step in every_step(self._steps) if isinstance(step, _Draft)]
        bindings = {binding.var: binding for draft in drafts for binding in draft.bindings}
        # What needs no tensor of the run is computed again in each part, where it may fuse: a dequantised weight, say.
        free: set[relax.Var] = set()
        for var, binding in bindings.items():
            if all(each in free or not _is_value(each) for each in variables(binding.value)):
                free.add(var)
        module, order = self.builder.get(), {var: index for index, var in enumerate(bindings)}

        def part(draft: _Draft) -> Part:
            own, params, pending = set(), {}, [var for value, _ in draft.results for var in variables(value)]
            while pending:
                if (var := pending.pop()) in own or var in params or not _is_value(var):
                    continue
                if var in bindings and (self._homes[var] is draft or var in free or not _is_tensor(var)):
                    own.add(var)
                    pending += variables(bindings[var].value)
                else:
                    params[var] = self._view(var).buffer
            if not draft.results:
                return Part(None, (), (), (), tuple(draft.needs))
            given = [relax.Var("size", relax.TensorType((0, each.origin), "uint8")) for each in draft.symbols]
            kept = [bindings[var] for var in sorted(own, key=order.__getitem__)]
            main = function_of([*given, *params], kept, [value for value, _ in draft.results])
            functions = {symbol: module[symbol] for symbol in collect(main, ir.GlobalVar)}
            whole = tvm.IRModule(functions)
            whole["main"] = main.with_attr(KEEPS_TYPES, True)
            slots = tuple(slot for _, slot in draft.results)
            return Part(whole, tuple(draft.symbols), tuple(params.values()), slots, tuple(draft.needs))

        parts = {draft: part(draft) for draft in reversed(drafts)}  # A part asks earlier ones for its inputs.

        def finished(steps: Sequence[Any]) -> tuple[Any, ...]:
            return tuple(
                Branch(step.condition, finished(step.then), finished(step.otherwise))
                if isinstance(step, Branch)
                else Loop(step.condition, finished(step.body))
                if isinstance(step, Loop)
                else parts[step]
                if isinstance(step, _Draft)
                else step
                for step in steps
            )

        return Program(tuple(self._slot_sizes), inputs, outputs, finished(self._steps))


def _is_tensor(value: Any) -> bool:
    return isinstance(value, relax.Expr) and isinstance(value.ty, relax.TensorType)


def _is_value(variable: relax.Var) -> bool:
    """Not a size."""
    return not isinstance(variable.ty, ir.PrimType)
