"""Dense layers and batched matrix products."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from tvm import relax, s_tir, te

from ..compute import matrices
from ..compute.layout import OUTPUT, Finish
from ..compute.operand import BLOCK, Operand, Shape, Weights
from ..compute.product import Product, pack_weights
from ..compute.words import per_word, weight_words
from ..ir import array_of, op_name
from ..sizes import below, is_open
from ..target import Family
from ..templates.tiled import Nest, T, TileConfig, Tiled
from ..workloads import BYTES, Dense, Matmul, NarrowDense, Workload
from .matching import Graph, described, matcher, template

_MOVES = ("permute_dims", "strided_slice", "nn.pad", "flip")


@matcher("matmul", last=True)
def _matmul(graph: Graph, call: relax.Call) -> relax.Expr | None:
    """One matrix of weights is packed if it is a constant, or has to be moved anyway."""
    packs = array_of(call.args[1]) is not None or op_name(graph.producer(call.args[1])) in _MOVES

    def describe(_attrs: Any, dtype: str, data: Shape, weight: Shape) -> Workload:
        data, weight = data if len(data) > 1 else (1, *data), weight if len(weight) > 1 else (*weight, 1)
        if packs and len(weight) == 2:
            return Dense((math.prod(data[:-1]), data[-1]), weight[::-1], dtype)
        return Matmul(data, weight, dtype)

    return described(graph, call, describe, swapped=["weight"] * (packs and call.args[1].ty.ndim <= 2))


M = TypeVar("M", Dense, Matmul, NarrowDense)


@dataclass(frozen=True)
class DenseConfig(TileConfig):
    template = "dense"


@dataclass(frozen=True)
class MatmulConfig(TileConfig):
    template = "matmul"


class Matrices(Tiled[M, T]):
    """Base of the templates in which a row is a pixel, and a column a channel."""

    packed = False

    def most_pixels(self, workload: M, config: T) -> int:
        return workload.output[-2]

    def guarded(self, workload: M) -> bool:
        step = BLOCK * per_word(workload.dtype)
        return not below(workload.data[-1], step + 1) and workload.data[-1] % step != 0

    def clamps(self, workload: M, config: T) -> bool:
        return is_open(workload.output[-2])

    def product(self, workload: M, config: T) -> Product:
        return matrices.matrix_product(workload, config.tile)

    def schedule(self, sch: s_tir.Schedule, workload: M, config: T, family: Family) -> None:
        matrix, row, column = sch.get_loops(sch.get_sblock(OUTPUT))
        row_tile, row = sch.split(row, [None, config.pixels])
        column_block, lane = sch.split(column, [None, BLOCK])
        self.schedule_tiles(sch, Nest([row_tile], column_block, row, lane, [matrix]), workload, config, family)


@template
class DenseTemplate(Matrices[Dense, DenseConfig]):
    """Weights are packed so that each tile streams its own from start to end."""

    config = DenseConfig
    operators = (Dense,)
    streams = 4  # A core's prefetcher keeps only so many reads in flight for each page.

    def pack(self, workload: Dense, config: DenseConfig, slot: str, weight: Weights) -> Weights:
        return pack_weights(*weight_words(workload, weight.reshape((*workload.weight, 1, 1)), config.blocks))

    def unpacked(self, workload: Dense, config: DenseConfig, slot: str, packed: Operand) -> Operand | None:
        return None if workload.dtype in BYTES else matrices.unpacked_weights(workload, packed)

    def define(self, workload: Dense, config: DenseConfig, inputs: Sequence[Operand], finish: Finish) -> te.Tensor:
        return matrices.dense(workload, config.tile, inputs[0], inputs[1].read, finish, *inputs[2:])


@template
class MatmulTemplate(Matrices[Matmul, MatmulConfig]):
    """A row of the second matrix is already 16 lanes side by side, so it needs no packing."""

    config = MatmulConfig
    operators = (Matmul,)

    def define(self, workload: Matmul, config: MatmulConfig, inputs: Sequence[Operand], finish: Finish) -> te.Tensor:
        return matrices.matmul(workload, config.tile, inputs[0], inputs[1], finish)
