"""Dense layers and batched matrix products."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from tvm import s_tir, te

from ..compute import matrices
from ..compute.layout import OUTPUT, Finish
from ..compute.operand import Operand, Weights
from ..compute.product import Product, pack_weights
from ..compute.words import per_word, weight_words
from ..target import LANES, Family
from ..workloads import Dense, Matmul
from .tiled import Nest, T, TileConfig, Tiled

M = TypeVar("M", Dense, Matmul)


@dataclass(frozen=True)
class DenseConfig(TileConfig):
    template = "dense"


@dataclass(frozen=True)
class MatmulConfig(TileConfig):
    template = "matmul"


class _Matrices(Tiled[M, T]):
    def reads_packed(self, workload: M) -> bool:
        return False

    def writes_packed(self, workload: M) -> bool:
        return False

    def most_pixels(self, workload: M, config: T) -> int:
        return workload.output[-2]

    def guarded(self, workload: M) -> bool:
        step = LANES * per_word(workload.dtype)
        return workload.data[-1] > step and workload.data[-1] % step != 0

    def product(self, workload: M, config: T) -> Product:
        return matrices.matrix_product(workload, config.tile)

    def schedule(self, sch: s_tir.Schedule, workload: M, config: T, family: Family) -> None:
        matrix, row, column = sch.get_loops(sch.get_sblock(OUTPUT))
        row_tile, row = sch.split(row, [None, config.pixels])
        column_block, lane = sch.split(column, [None, LANES])
        self.schedule_tiles(sch, Nest([row_tile], column_block, row, lane, [matrix]), workload, config, family)


class DenseTemplate(_Matrices[Dense, DenseConfig]):
    """Weights are packed so that each tile streams its own from start to end."""

    config = DenseConfig
    operators = (Dense,)

    def pack_weights(self, workload: Dense, config: DenseConfig, weight: Weights) -> Weights:
        return pack_weights(*weight_words(workload, weight.reshape((*workload.weight, 1, 1)), config.blocks))

    def define(self, workload: Dense, config: DenseConfig, inputs: Sequence[Operand], finish: Finish) -> te.Tensor:
        return matrices.dense(workload, config.tile, inputs[0], inputs[1].read, finish, *inputs[2:])


class MatmulTemplate(_Matrices[Matmul, MatmulConfig]):
    """A row of the second matrix is already 16 lanes side by side, so it needs no packing."""

    config = MatmulConfig
    operators = (Matmul,)

    def packs_weights(self, workload: Matmul) -> bool:
        return False

    def define(self, workload: Matmul, config: MatmulConfig, inputs: Sequence[Operand], finish: Finish) -> te.Tensor:
        return matrices.matmul(workload, config.tile, inputs[0], inputs[1], finish)
