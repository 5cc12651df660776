"""Convolutions and matrix products on the matrix engines."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

import numpy as np
from tvm import s_tir, te

from ..compute import engine_convolution, engine_halo, engine_matrices
from ..compute.engine_halo import HALO, Halo
from ..compute.engines import EngineProduct
from ..compute.layout import OUTPUT, Finish
from ..compute.operand import BLOCK, Expr, Operand, Weights
from ..compute.transposed import as_oihw
from ..ir import LARGEST_TENSOR
from ..lowering.engines import ROWS
from ..sizes import below, is_open
from ..target import BLOCK_2D, Family
from ..templates.base import Effort
from ..templates.engines import STEP_BYTES, E, EngineConfig, EngineNest, OnEngines
from ..workloads import Conv2d, Conv2dTranspose, Dense, Matmul, Workload
from .convolution import is_first_layer, straddles
from .matching import template


@dataclass(frozen=True)
class PointwiseConfig(EngineConfig):
    template = "conv2d_dpas_pointwise"


@dataclass(frozen=True)
class ColumnsConfig(EngineConfig):
    template = "conv2d_dpas_columns"
    columns: int = 1
    """Lines in a tile."""


@dataclass(frozen=True)
class HaloConfig(EngineConfig):
    template = "conv2d_dpas_halo"
    fold: int = field(default=0, metadata={"choices": (0, 1, 2), "least": 0})
    """For few input channels: 1 counts the kernel's columns among them, and 2 its rows too."""


@dataclass(frozen=True)
class PhasesConfig(EngineConfig):
    template = "conv2d_dpas_phases"


@dataclass(frozen=True)
class _MatrixConfig(EngineConfig):
    read: str = field(default="direct", metadata={"choices": ("direct", "copy")})
    """Whether the data is read where it lies, or from a copy in the order of reading."""


@dataclass(frozen=True)
class DenseConfig(_MatrixConfig):
    template = "dense_dpas"


@dataclass(frozen=True)
class MatmulConfig(_MatrixConfig):
    template = "matmul_dpas"


class _Convolution(OnEngines[Any, E]):
    operators: ClassVar[tuple[type[Workload], ...]] = (Conv2d,)
    packed = True

    def declines(self, workload: Conv2d) -> str | None:
        if below(LARGEST_TENSOR, math.prod(workload.data)):  # As a 3-D layer's rows can be.
            return "its input is a view that is too large to store"
        return super().declines(workload) or straddles(workload)

    def pack(self, workload: Any, config: E, slot: str, weight: Weights) -> Weights:
        return self.product(workload, config).pack(weight)

    def schedule(self, sch: s_tir.Schedule, workload: Any, config: E, family: Family) -> None:
        image, channel_block, *phase, position, channel = sch.get_loops(sch.get_sblock(OUTPUT))
        tile, pixel = sch.split(position, [None, config.pixels])
        self.schedule_tiles(sch, EngineNest([image, tile, *phase], channel_block, [pixel], channel), workload, config)


def _not_in_place(conv: Conv2d) -> str | None:
    """Why the engines cannot read the data where it lies."""
    if is_open(*conv.data[2:]):
        return "its picture's sides are open"
    if is_first_layer(conv) or (conv.groups > 1 and conv.group_inputs % BLOCK):
        return f"its inputs do not come in blocks of {BLOCK} channels"
    return None


@template
class Pointwise(_Convolution[PointwiseConfig]):
    """In NCHW16c, 8 consecutive pixels of float16 already are the rows of one instruction."""

    config = PointwiseConfig
    dtypes = ("float16",)

    def declines(self, workload: Conv2d) -> str | None:
        if (workload.kernel, workload.stride) != ((1, 1), (1, 1)) or any(workload.padding):
            return "it is not 1×1 with no stride and no padding"
        if below(math.prod(workload.output[2:]), ROWS):
            return f"it has fewer than {ROWS} pixels"
        return super().declines(workload) or _not_in_place(workload)

    def most_pixels(self, workload: Conv2d, config: PointwiseConfig) -> int:
        return math.prod(workload.output[2:]) // ROWS * ROWS

    def product(self, workload: Conv2d, config: PointwiseConfig) -> EngineProduct:
        return engine_convolution.pointwise_product(workload, config.tile(workload.dtype))

    def define(self, workload: Conv2d, config: PointwiseConfig, inputs: Sequence[Operand], finish: Finish) -> te.Tensor:
        return engine_convolution.pointwise(workload, config.tile(workload.dtype), inputs, finish)


@template
class Columns(_Convolution[ColumnsConfig]):
    """2-D block reads bring columns of pixels, with the padding's zeros."""

    config = ColumnsConfig
    requires = OnEngines.requires | {BLOCK_2D}
    lanes = (16,)
    dtypes = ("float16",)

    def declines(self, workload: Conv2d) -> str | None:
        if below(workload.data[3] * workload.stride[0], 2):
            return "its rows are too short for a 2-D block read"
        return super().declines(workload) or _not_in_place(workload)

    def knobs(self, family: Family) -> Mapping[str, Sequence[Any]]:
        return {**super().knobs(family), "pixels": (8, 16), "columns": (2, 4, 5, 7), "depth": (1,)}

    def most_pixels(self, workload: Conv2d, config: ColumnsConfig) -> int:
        return workload.output[2]

    def fit(self, workload: Conv2d, config: ColumnsConfig) -> ColumnsConfig:
        columns = min(config.columns, workload.output[3])
        return super().fit(workload, dataclasses.replace(config, columns=columns, depth=1))

    def product(self, workload: Conv2d, config: ColumnsConfig) -> EngineProduct:
        return engine_convolution.columns_product(workload, config.tile(workload.dtype))

    def effort(self, workload: Conv2d, config: ColumnsConfig) -> Effort:
        # Rates are for lines that neighbouring taps share. Setting up the read of any other takes as long as a dpas.
        effort, product = super().effort(workload, config), self.product(workload, config)
        further = product.read_lines - (product.lines + product.taps - 1) if product.taps > 1 else product.lines
        dpas = product.taps * product.slices * product.lines * product.fragments
        return dataclasses.replace(effort, flops=effort.flops * (1 + further / dpas))

    def define(self, workload: Conv2d, config: ColumnsConfig, inputs: Sequence[Operand], finish: Finish) -> te.Tensor:
        return engine_convolution.by_columns(workload, config.tile(workload.dtype), inputs, finish)

    def schedule(self, sch: s_tir.Schedule, workload: Conv2d, config: ColumnsConfig, family: Family) -> None:
        image, channel_block, row, column, channel = sch.get_loops(sch.get_sblock(OUTPUT))
        row_tile, row = sch.split(row, [None, config.pixels])
        column_tile, column = sch.split(column, [None, config.columns])
        nest = EngineNest([image, row_tile, column_tile], channel_block, [row, column], channel)
        self.schedule_tiles(sch, nest, workload, config)


@template
class Haloed(_Convolution[HaloConfig]):
    """Any convolution, from a padded copy of its data."""

    config = HaloConfig

    def stages(self, config: HaloConfig) -> tuple[str, ...]:
        return HALO, "product"

    def reads_packed(self, workload: Conv2d) -> bool:
        return not is_first_layer(workload)

    def knobs(self, family: Family) -> Mapping[str, Sequence[Any]]:
        return {**super().knobs(family), "fold": (0, 1, 2)}

    def most_pixels(self, workload: Conv2d, config: HaloConfig) -> int:
        return Halo.of(workload, config.fold).outputs

    def fit(self, workload: Conv2d, config: HaloConfig) -> HaloConfig:
        # Folding only fills steps that the channels leave partly empty.
        fold = config.fold if workload.group_inputs < config.tile(workload.dtype).engine.depth else 0
        halo = Halo.of(workload, fold)
        fold = next(less for less in range(3) if Halo.of(workload, less) == halo)
        depth = config.depth if len(halo.across.offsets) == 1 else 1
        return super().fit(workload, dataclasses.replace(config, fold=fold, depth=depth))

    def product(self, workload: Conv2d, config: HaloConfig) -> EngineProduct:
        return Halo.of(workload, config.fold).product(config.tile(workload.dtype))

    def copied(self, workload: Conv2d, config: HaloConfig) -> int:
        return math.prod(Halo.of(workload, config.fold).shape(config.tile(workload.dtype))[:-1]) * STEP_BYTES

    def pack(self, workload: Conv2d, config: HaloConfig, slot: str, weight: Weights) -> Weights:
        return super().pack(workload, config, slot, Halo.of(workload, config.fold).arranged(weight))

    def define(self, workload: Conv2d, config: HaloConfig, inputs: Sequence[Operand], finish: Finish) -> te.Tensor:
        return Halo.of(workload, config.fold).define(config.tile(workload.dtype), inputs, finish)

    def stored_at(self, workload: Conv2d, config: HaloConfig, index: Sequence[Expr]) -> Sequence[Expr]:
        return Halo.of(workload, config.fold).place(*index)


@template
class Phases(_Convolution[PhasesConfig]):
    """A transposed convolution, a phase of the stride at a time, from a padded copy of its data."""

    config = PhasesConfig
    operators = (Conv2dTranspose,)

    def stages(self, config: PhasesConfig) -> tuple[str, ...]:
        return HALO, "product"

    def most_pixels(self, workload: Conv2dTranspose, config: PhasesConfig) -> int:
        return engine_halo.phases_halo(workload).outputs

    def product(self, workload: Conv2dTranspose, config: PhasesConfig) -> EngineProduct:
        return engine_halo.phases_product(workload, config.tile(workload.dtype))

    def copied(self, workload: Conv2dTranspose, config: PhasesConfig) -> int:
        return math.prod(engine_halo.phases_halo(workload).shape(config.tile(workload.dtype))[:-1]) * STEP_BYTES

    def pack(self, workload: Conv2dTranspose, config: PhasesConfig, slot: str, weight: Weights) -> Weights:
        return super().pack(workload, config, slot, as_oihw(workload, weight))

    def define(
        self, workload: Conv2dTranspose, config: PhasesConfig, inputs: Sequence[Operand], finish: Finish
    ) -> te.Tensor:
        return engine_halo.by_phases(workload, config.tile(workload.dtype), inputs, finish)

    def stored_at(self, workload: Conv2dTranspose, config: PhasesConfig, index: Sequence[Expr]) -> Sequence[Expr]:
        return engine_halo.phase_place(workload, *index)


M = TypeVar("M", bound=_MatrixConfig)


class _Matrices(OnEngines[Any, M]):
    def knobs(self, family: Family) -> Mapping[str, Sequence[Any]]:
        return {**super().knobs(family), "read": ("direct", "copy")}

    def stages(self, config: M) -> tuple[str, ...]:
        copies: list[str] = [engine_matrices.ROWS_COPY] * (config.read == "copy")
        copies += [engine_matrices.COLUMNS_COPY] * isinstance(config, MatmulConfig)
        return (*copies, "product") if copies else ()

    def reads_stored(self, config: M) -> bool:
        return config.read == "direct"

    def most_pixels(self, workload: Dense | Matmul, config: M) -> int:
        return workload.output[-2]

    def misfit(self, workload: Dense | Matmul, config: M, family: Family) -> str | None:
        row = workload.data[-1] * np.dtype(workload.dtype).itemsize
        whole = not is_open(row) and row % STEP_BYTES == 0 and row >= 2 * STEP_BYTES
        if config.read == "direct" and not (whole and BLOCK_2D in family.features):
            return "read=direct needs 2-D block reads, and rows of a fixed number of whole steps, two or more"
        return super().misfit(workload, config, family)

    def product(self, workload: Dense | Matmul, config: M) -> EngineProduct:
        return engine_matrices.matrix_product(workload, config.tile(workload.dtype))

    def copied(self, workload: Dense | Matmul, config: M) -> int:
        count = math.prod(workload.data) * (config.read == "copy")
        count += math.prod(workload.weight) * isinstance(workload, Matmul)
        return count * np.dtype(workload.dtype).itemsize

    def schedule(self, sch: s_tir.Schedule, workload: Dense | Matmul, config: M, family: Family) -> None:
        matrix, row, column = sch.get_loops(sch.get_sblock(OUTPUT))
        row_tile, row = sch.split(row, [None, config.pixels])
        column_block, column = sch.split(column, [None, BLOCK])
        self.schedule_tiles(sch, EngineNest([matrix, row_tile], column_block, [row], column), workload, config)


@template
class DenseOnEngines(_Matrices[DenseConfig]):
    """Weights are packed so that each tile streams its own from start to end."""

    config = DenseConfig
    operators = (Dense,)

    def pack(self, workload: Dense, config: DenseConfig, slot: str, weight: Weights) -> Weights:
        return self.product(workload, config).pack(weight.reshape((*workload.weight, 1, 1)))

    def define(self, workload: Dense, config: DenseConfig, inputs: Sequence[Operand], finish: Finish) -> te.Tensor:
        return engine_matrices.dense(workload, config.tile(workload.dtype), config.read == "copy", inputs, finish)


@template
class MatmulOnEngines(_Matrices[MatmulConfig]):
    """The second matrix is packed on every run."""

    config = MatmulConfig
    operators = (Matmul,)

    def define(self, workload: Matmul, config: MatmulConfig, inputs: Sequence[Operand], finish: Finish) -> te.Tensor:
        return engine_matrices.matmul(workload, config.tile(workload.dtype), config.read == "copy", inputs, finish)
