"""The inverted residual in one kernel, on XMX.

A work-group makes a small patch of the result. It copies the inputs to local memory. Each sub-group then expands
a block of hidden channels by `dpas`. A lane is a channel, so the depthwise window slides over the lane's own registers.
The blocks meet in local memory, from which the sub-groups project.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from tvm import tirx

from ...dtypes import HALVES
from ...lowering.dpas import ROWS, WORDS, Dpas
from ...lowering.even_threads import FUSED_LANES
from ...lowering.intrinsics import LocalBlockAccess
from ...shapes.sizes import capped, is_open
from ...shapes.symbolic import expression
from ...target import MATRIX_ENGINES, Family
from ...workloads import InvertedResidual
from ...workloads.base import span
from ..base import Config, Effort, ThreadCost
from ..composite import Chain, Fused
from ..gemm.register_tile import pack_terms
from ..gemm.tiling import largest_divisor
from ..gemm.weights import pack_for_dpas
from ..gemm.xmx import declines_resources, joined, read_item
from ..gemm.xmx_cost import DPAS_CLOCKS, L2_CLOCKS, REGISTERS, SPARE, START_CLOCKS, STEP_BYTES
from ..imperative import Array, Routine
from ..matching import template
from ..operand import BLOCK, Expr, Operand, Weights, ceil_div, round_up, unravel, zero_padded
from .inverted import declines_layers, hidden_layer, reads_picture
from .xmx_halo import divided

_MOST_FRAGMENTS = 4
"""Of a tile of the projection."""

# In clocks, fitted to the estimate of `topi-intel inspect`.
_ACTIVATION = 7
"""A value's bias, activation and mask."""
_MESSAGE = 8
"""A read or write of one pixel, with its address and its guard."""
_WEIGHTS_CLOCKS = 500
"""A wait for weights, which come from L2 or from memory."""
_STALLS = 2
"""How much longer than its instructions a thread takes alone."""


@dataclass(frozen=True)
class XmxInvertedConfig(Config):
    template = "inverted_residual_dpas"
    lanes: int = field(default=16, metadata={"choices": (8, 16)})
    """XMX's sub-group size."""
    rows: int = 1
    """Rows of a work-group's patch."""
    columns: int = 1
    """Its columns."""
    gang: int = 1
    """Sub-groups in a work-group, among which the blocks of hidden channels are shared out."""


class _Patch:
    """The extents of a work-group's share. A fragment is 8 pixels, across rows."""

    def __init__(self, block: InvertedResidual, config: XmxInvertedConfig) -> None:
        self.window = window = hidden_layer(block)
        sides = zip((config.rows, config.columns), window.stride, window.kernel, window.dilation, strict=True)
        self.height, self.pitch = ((count - 1) * stride + span(*taps) for count, stride, *taps in sides)
        """Of the expanded patch, with its padding."""
        self.whole_rows = config.columns == window.output[3] and not is_open(window.data[3])
        self.skipped = window.padding[1] * self.whole_rows
        self.width = min(window.data[3], self.pitch - self.skipped) if self.whole_rows else self.pitch
        """Columns that are expanded. Whole rows leave out their padding."""
        self.steps = ceil_div(math.prod(block.expansion[1:]), BLOCK) * bool(block.expansion)
        self.blocks, self.slices = ceil_div(window.data[1], BLOCK), BLOCK // config.lanes
        self.fragments = ceil_div(self.height * self.width, ROWS)
        self.output_fragments = ceil_div(config.rows * config.columns, ROWS)
        patches = ceil_div(window.output[2], config.rows), ceil_div(window.output[3], config.columns)
        self.grid = window.output[0], *patches, 1 if block.outputs else ceil_div(self.blocks, config.gang)
        self.output_slices = ceil_div(block.outputs, BLOCK) * self.slices
        least = ceil_div(self.output_slices * self.output_fragments, config.gang)
        self.tile = largest_divisor(self.output_fragments, min(least, _MOST_FRAGMENTS))
        """Fragments that a sub-group projects together."""
        self.operands = {
            "inputs": self.steps * self.fragments,
            "hidden": self.blocks * self.output_fragments * bool(block.outputs),
        }
        """Operands of `dpas` in local memory."""
        values = self.fragments * ROWS + config.rows * config.columns * self.slices
        self.registers = values + WORDS * min(self.steps, 2) + math.prod(block.kernel) + 2 * SPARE

    def depth(self, steps: int, fragments: int) -> int:
        """How many steps' weights are read together, beside so many fragments of sums and of inputs."""
        room = REGISTERS * (1 + (self.registers > REGISTERS)) - 2 * SPARE - fragments * ROWS
        return largest_divisor(steps, room // (WORDS + fragments * ROWS * self.slices // 2))


class _Writer:
    """The statements of one sub-group."""

    def __init__(
        self, code: Routine, chain: Chain, block: InvertedResidual, config: XmxInvertedConfig, *thread: Expr
    ) -> None:
        self.code, self.chain, self.block, self.config = code, chain, block, config
        self.patch, self.dpas = _Patch(block, config), Dpas(block.dtype, config.lanes)
        self.window, self.data = self.patch.window, chain.inputs["data"]
        sizes = {name: count * config.lanes * ROWS for name, count in self.patch.operands.items() if count}
        self.local = {name: code.array(size, self.dpas.item_dtype, name, "shared") for name, size in sizes.items()}
        group, self.member, self.lane = thread
        self.image, band, strip, self.share = unravel(group, self.patch.grid)
        self.top, self.left = band * config.rows, 0 if self.patch.whole_rows else strip * config.columns

    def write(self) -> None:
        code, patch, (rows, columns) = self.code, self.patch, (self.config.rows, self.config.columns)
        if self.block.expansion:
            self._copy_inputs()
        code.barrier()
        with self._blocks() as block:
            results = code.array(patch.slices * rows * columns, self.block.dtype, "results")
            for piece in range(patch.slices):
                sums, lane = self._window_sums(block, piece), piece * self.config.lanes + self.lane
                with code.unrolled(rows, "row") as row, code.unrolled(columns, "column") as column:
                    total, y, x = sums[row * columns + column], self.top + row, self.left + column
                    if self.block.outputs:
                        layer = "depthwise" if self.block.kernel else "elementwise"
                        index = self.image, block * BLOCK + lane, *self._clamped(y, x, self.window.output)
                        results[(piece * rows + row) * columns + column] = self.chain.activated(layer, total, index)
                    else:
                        self._store(total, block, lane, y, x)
            if self.block.outputs:
                self._share(block, results)
        if self.block.outputs:
            code.barrier()
            self._project()

    def _share(self, block: Expr, results: Array) -> None:
        """Put a block's results in local memory. A lane's item holds its own channel of each slice."""
        code, patch, area = self.code, self.patch, self.config.rows * self.config.columns
        with code.unrolled(patch.output_fragments, "fragment") as fragment:
            items = code.array(ROWS, self.dpas.item_dtype, "items")
            with code.unrolled(ROWS, "pixel") as at:
                pixel = tirx.min(fragment * ROWS + at, area - 1)
                items[at] = joined([results[piece * area + pixel] for piece in range(patch.slices)])
            self._move("write", items[0], "hidden", block * patch.output_fragments + fragment)

    @contextlib.contextmanager
    def _blocks(self) -> Iterator[Expr]:
        """A sub-group's blocks of hidden channels. With no projection, it has only one."""
        count, gang = self.patch.blocks, self.config.gang
        if self.block.outputs:
            with self.code.shared_out(count, self.member, gang, "block") as block:
                yield block
        else:
            with self.code.when(self.share * gang + self.member < count):
                yield self.share * gang + self.member

    def _move(self, action: str, own: Expr, name: str, operand: Expr) -> None:
        """Read or write one operand of local memory."""
        access = LocalBlockAccess(action, self.dpas.item_dtype, self.config.lanes)
        self.code.run(access.call(own, self.local[name][operand * ROWS * self.config.lanes]))

    def _input_pixel(self, row: Expr, column: Expr) -> tuple[Expr, Expr]:
        """The coordinates of a pixel of the expanded patch."""
        (top, left, _, _), (down, across) = self.window.padding, self.window.stride
        return self.top * down - top + row, self.left * across - left + self.patch.skipped + column

    @staticmethod
    def _clamped(y: Expr, x: Expr, shape: Sequence[int]) -> list[Expr]:
        return [tirx.max(tirx.min(at, expression(size - 1)), 0) for at, size in zip((y, x), shape[2:], strict=True)]

    def _copy_inputs(self) -> None:
        """A first layer's taps count among its channels."""
        code, patch, first, count = self.code, self.patch, self.block.part("expansion"), self.dpas.per_item

        def term(k: Expr, y: Expr, x: Expr) -> Expr:
            channel, *taps = unravel(k, first.weight[1:])
            sides = zip((y, x), first.stride, taps, first.padding, strict=False)
            at = (position * stride + tap - padding for position, stride, tap, padding in sides)
            return self.data.guarded(self.image, channel, *at, fill=0, inside=[0])

        with code.shared_out(patch.steps * patch.height, self.member, self.config.gang, "line") as line:
            items, (step, row) = code.array(patch.width, self.dpas.item_dtype, "items"), divided(line, patch.height)
            with code.unrolled(patch.width, "column") as column:
                item, pixel = step * self.config.lanes + self.lane, self._input_pixel(row, column)
                if reads_picture(self.block):
                    items[column] = joined([term(item * count + part, *pixel) for part in range(count)])
                else:
                    index = self.image, item, *self._clamped(*pixel, self.window.data)
                    items[column] = read_item(self.dpas, self.data, 1, index)
            with code.unrolled(patch.width, "column") as column:
                at = step * patch.fragments * ROWS + row * patch.width + column
                self.local["inputs"][at * self.config.lanes + self.lane] = items[column]

    def _multiply(
        self, source: str, first: Callable[[Expr], Expr], fragments: int, weights: Operand, *at: Expr
    ) -> Array:
        """Sums of so many fragments, from operand `first(step)` on, and the slice of weights `at` a block."""
        code, steps, (block, piece) = self.code, weights.shape[1], at
        depth = self.patch.depth(steps, fragments)
        sums, columns = code.array(fragments * ROWS, "float32", "sums"), code.array(depth * WORDS, "int32", "columns")
        rows = code.array(fragments * ROWS, self.dpas.item_dtype, "rows")
        with code.unrolled(fragments * ROWS, "sum") as number:
            sums[number] = 0
        with code.loop(steps // depth, "turn") as turn:
            with code.unrolled(depth, "step") as step, code.unrolled(WORDS, "word") as word:
                columns[step * WORDS + word] = weights.read(block, turn * depth + step, 0, 0, piece, word, self.lane)
            with code.unrolled(depth, "step") as step, code.unrolled(fragments, "fragment") as fragment:
                self._move("read", rows[fragment * ROWS], source, first(turn * depth + step) + fragment)
                operands = (rows, fragment * ROWS), (columns, step * WORDS), (sums, fragment * ROWS)
                code.run(self.dpas.call(*(array[start + n] for array, start in operands for n in range(ROWS))))
        return sums

    def _expanded(self, block: Expr, piece: int) -> Array:
        """A slice of the expanded patch, with zeros in the padding."""
        code, patch, (height, width) = self.code, self.patch, map(expression, self.window.data[2:])
        values, channel = code.array(patch.height * patch.pitch, "float32", "expanded"), self._channel(block, piece)
        with code.unrolled(patch.height * patch.pitch, "pixel") as at:
            values[at] = 0
        if self.block.expansion:
            weights = self.chain.inputs["expansion"]
            sums = self._multiply("inputs", lambda step: step * patch.fragments, patch.fragments, weights, block, piece)
        with code.unrolled(patch.height, "row") as row, code.unrolled(patch.width, "column") as column:
            y, x = self._input_pixel(row, column)
            index = self.image, channel, *self._clamped(y, x, self.window.data)
            if self.block.expansion:
                value = self.chain.activated("expansion", sums[row * patch.width + column], index)
            else:
                value = self.data.clamped(*index, inside=(0, 2, 3))
            inside = tirx.all(y >= 0, y < height, x >= 0, x < width)
            known = code.let(value.astype("float32"), "value")
            values[row * patch.pitch + patch.skipped + column] = tirx.Select(inside, known, 0.0)
        return values

    def _channel(self, block: Expr, piece: int) -> Expr:
        return block * BLOCK + piece * self.config.lanes + self.lane

    def _window_sums(self, block: Expr, piece: int) -> Array:
        """A slice of the depthwise layer, ahead of its epilogue. An elementwise layer's is its data."""
        code, window, (rows, columns) = self.code, self.window, (self.config.rows, self.config.columns)
        weights, sums = (
            code.array(math.prod(window.kernel), "float32", "taps"),
            code.array(rows * columns, "float32", "window"),
        )
        if not self.block.kernel:
            with code.unrolled(rows, "row") as row, code.unrolled(columns, "column") as column:
                index = (
                    self.image,
                    self._channel(block, piece),
                    *self._clamped(self.top + row, self.left + column, window.data),
                )
                sums[row * columns + column] = self.data.clamped(*index, inside=(0, 2, 3))
            return sums
        with code.unrolled(math.prod(window.kernel), "tap") as tap:
            weights[tap] = self.chain.inputs["depthwise"].read(block, tap, 0, piece * self.config.lanes + self.lane)
        values = self._expanded(block, piece)
        with code.unrolled(rows, "row") as row, code.unrolled(columns, "column") as column:
            sums[row * columns + column] = 0
            with code.unrolled(window.kernel[0], "kernel_row") as down, code.unrolled(window.kernel[1], "tap") as tap:
                y = row * window.stride[0] + down * window.dilation[0]
                x = column * window.stride[1] + tap * window.dilation[1]
                sums[row * columns + column] += (
                    values[y * self.patch.pitch + x] * weights[down * window.kernel[1] + tap]
                )
        return sums

    def _project(self) -> None:
        code, patch, config = self.code, self.patch, self.config
        tiles = patch.output_fragments // patch.tile
        with code.shared_out(patch.output_slices * tiles, self.member, config.gang, "task") as task:
            tile, block, piece = unravel(task, (tiles, patch.output_slices // patch.slices, patch.slices))

            def first(step: Expr) -> Expr:
                return step * patch.output_fragments + tile * patch.tile

            sums = self._multiply("hidden", first, patch.tile, self.chain.inputs["projection"], block, piece)
            with code.unrolled(patch.tile * ROWS, "pixel") as at:
                pixel = tile * patch.tile * ROWS + at
                row, column = divided(pixel, config.columns)
                if patch.whole_rows:  # In this form the lowering joins the two again.
                    y, x = divided(self.top * config.columns + pixel, config.columns)
                else:
                    y, x = self.top + row, self.left + column
                self._store(
                    sums[at], block, piece * config.lanes + self.lane, y, x, pixel < config.rows * config.columns
                )

    def _store(self, total: Expr, block: Expr, lane: Expr, y: Expr, x: Expr, *where: Expr) -> None:
        height, width = map(expression, self.block.output[2:])
        with self.code.when(tirx.all(*where, y < height, x < width)):
            self.chain.store(total, self.image, block, lane, y, x)


@template
class XmxInverted(Fused[InvertedResidual, XmxInvertedConfig]):
    """By patches whose expansion stays in registers. It saves launches, and the expanded tensor's trip through L2."""

    config = XmxInvertedConfig
    operators = (InvertedResidual,)
    requires = frozenset({MATRIX_ENGINES})
    lanes = (8, 16)

    def declines(self, workload: InvertedResidual) -> str | None:
        return declines_layers(workload) if workload.dtype in HALVES else f"it takes only {', '.join(HALVES)}"

    def reads_packed(self, workload: InvertedResidual) -> bool:
        return not reads_picture(workload)

    def fit(self, workload: InvertedResidual, config: XmxInvertedConfig) -> XmxInvertedConfig:
        _, hidden, height, width = hidden_layer(workload).output
        # Sub-groups with equal shares leave the fewest idle. DG2 needs an even count of threads.
        blocks = ceil_div(hidden, BLOCK)
        gang = round_up(ceil_div(blocks, ceil_div(blocks, config.gang)), 2 if config.lanes == FUSED_LANES else 1)
        rows, columns = capped(config.rows, height), capped(config.columns, width)
        return dataclasses.replace(config, rows=rows, columns=columns, gang=gang)

    def misfit(self, workload: InvertedResidual, config: XmxInvertedConfig, family: Family) -> str | None:
        patch = _Patch(workload, config)
        memory = sum(patch.operands.values()) * ROWS * STEP_BYTES
        return declines_resources(family, config.lanes, config.gang, memory, patch.registers)

    def candidates(self, workload: InvertedResidual, family: Family) -> Sequence[XmxInvertedConfig]:
        lanes, width = min(family.lanes), workload.output[3]
        columns = [4, 8, 12] if is_open(width) else sorted({ceil_div(width, ceil_div(width, n)) for n in (4, 8, 14)})
        gangs = (family.work_group // lanes,) if workload.outputs else (4, 8, 16)
        return [XmxInvertedConfig(lanes, *knobs) for knobs in itertools.product((1, 2, 4, 7), columns, gangs)]

    def effort(self, workload: InvertedResidual, config: XmxInvertedConfig) -> Effort:
        patch, area = _Patch(workload, config), config.rows * config.columns
        copies = ceil_div(patch.steps * patch.height, config.gang)
        slices = patch.slices * (ceil_div(patch.blocks, config.gang) if workload.outputs else 1)
        tasks = ceil_div(patch.output_slices * patch.output_fragments // patch.tile, config.gang)
        expanded = patch.height * patch.width * bool(workload.kernel)
        each = expanded * _ACTIVATION + area * (math.prod(workload.kernel) + _ACTIVATION)
        each += _MESSAGE * (0 if workload.expansion else expanded or area) + _MESSAGE * area * (not workload.outputs)
        copying = patch.width * _MESSAGE * (1 + 2 * patch.slices * reads_picture(workload))
        instructions = copies * copying + slices * each + tasks * patch.tile * ROWS * (_ACTIVATION + _MESSAGE)
        dpas = slices * patch.steps * patch.fragments + tasks * patch.blocks * patch.tile
        products = (max(patch.steps, 1), patch.fragments), (patch.blocks, patch.tile)
        turns = [steps // patch.depth(steps, fragments) for steps, fragments in products]
        waits = copies * L2_CLOCKS + (slices * (1 + turns[0]) + tasks * (1 + turns[1])) * _WEIGHTS_CLOCKS
        clocks = START_CLOCKS + waits + _STALLS * (instructions + dpas * DPAS_CLOCKS)
        weights = (slices * patch.steps + tasks * patch.blocks) * config.lanes * STEP_BYTES
        pixels = (
            copies * patch.width + slices * (0 if workload.expansion else expanded or area) + tasks * patch.tile * ROWS
        )
        moved = weights + pixels * STEP_BYTES
        thread = ThreadCost(config.gang, clocks, instructions + dpas * DPAS_CLOCKS / 4, moved, moved)
        traffic = 2 * sum(math.prod(slot.shape) for slot in workload.slots[1:])
        return Effort(workload.flops, math.prod(patch.grid) * config.gang, traffic, patch.registers, thread=thread)

    def pack(self, workload: InvertedResidual, config: XmxInvertedConfig, slot: str, weight: Weights) -> Weights:
        if slot == "depthwise":
            return pack_terms(weight, 1, 1)
        outputs, terms, slices = weight.shape[0], math.prod(weight.shape[1:]), BLOCK // config.lanes
        weight = zero_padded(weight.reshape((outputs, terms)), (outputs, terms := round_up(terms, BLOCK)))
        if slot == "projection":  # In the order of the items that `_share` makes.
            weight = weight.reshape((outputs, terms // BLOCK, slices, config.lanes)).transpose((0, 1, 3, 2))
        return pack_for_dpas(weight.reshape((outputs, terms, 1, 1)), Dpas(workload.dtype, config.lanes), 1, False)

    def write(self, code: Routine, chain: Chain, workload: InvertedResidual, config: XmxInvertedConfig) -> None:
        patch = _Patch(workload, config)
        with code.sub_groups(math.prod(patch.grid), config.gang, config.lanes) as thread:
            with code.large_registers() if patch.registers > REGISTERS else contextlib.nullcontext():
                _Writer(code, chain, workload, config, *thread).write()
