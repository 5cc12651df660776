"""What a thread of a product on XMX costs. The constants are fitted to the estimate of `topi-intel inspect`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ...lowering.dpas import ROWS, WORDS
from ...lowering.even_threads import FUSED_LANES
from ..base import ThreadCost

if TYPE_CHECKING:
    from .xmx import XmxConfig, XmxProduct

STEP_BYTES = 32
"""Of a row of one `dpas`."""
REGISTERS = 128
"""32-bit values that a lane holds at XMX's sub-group size, or twice as many with half the threads."""
SPARE = 16
"""Registers that go to the thread's payload, addresses and messages."""
_IN_FLIGHT = 24
"""Further registers that a pipeline needs, for the addresses of all its reads and for its prefetches."""

# In clocks.
DPAS_CLOCKS = 16
L2_CLOCKS, MEMORY_CLOCKS = 200, 650
START_CLOCKS = 900
"""Reading the kernel's arguments, working out addresses, and the epilogue's one wait."""
_MESSAGE, _MESSAGE_2D = 12, 24
"""A read of one operand, with its address; and one by a 2-D block read, which describes its surface too."""
_DECODING = 90
"""Of one operand from weights of few bits."""
_RESULT, _RESULT_BUSY = 30, 14
"""Each value of a lane in a typical epilogue: its bias, its activation and its store."""
_PARTIAL_SUM = 16
"""Each value of a lane that goes through local memory."""
_DUMMIES = 1.45, 1.15
"""DG2's compiler starts each chain of `dpas` with a dummy one. It makes longer chains with twice the registers."""

LAUNCH_MICROSECONDS = 2.5
STILL_COPIED = 0.25
"""The share of a network's layers whose data is copied, though its producer could store their layout."""
_COPIED_BYTES_A_MICROSECOND = 1e6


def registers(product: XmxProduct, pipeline: bool) -> int:
    """Sums, weights and inputs. A pipeline holds a whole turn's operands, and a plain loop those of one tap."""
    lines = product.read_lines if pipeline or product.read_lines < product.lines * product.taps else product.lines
    inputs = lines * product.pixels * WORDS // product.dpas.lanes
    weights = product.slices * WORDS * (product.taps if pipeline else 1)
    if product.bits < 16:  # A turn's words and scales, and the halves of the operands that are being decoded.
        weights = product.slices * product.taps * (product.bits // 2 + 1) + 6 * WORDS
    return product.slices * product.lines * product.pixels + weights + inputs + SPARE + _IN_FLIGHT * pipeline


def copy_microseconds(launches: int, size: int) -> float:
    """Of launches that copy so many bytes."""
    return launches * LAUNCH_MICROSECONDS + size / _COPIED_BYTES_A_MICROSECOND


def thread_cost(product: XmxProduct, config: XmxConfig, before: float) -> ThreadCost:
    """Weights are taken to come from memory, and data from L2."""
    lanes, turns = product.dpas.lanes, product.steps // product.split * product.rows
    weights, inputs = product.taps * product.slices, product.read_lines * product.fragments
    dpas = DPAS_CLOCKS * weights * product.lines * product.fragments
    if lanes == FUSED_LANES:
        dpas = round(dpas * _DUMMIES[registers(product, config.pipeline) > REGISTERS])
    decoding = _DECODING * weights * (product.bits < 16)
    reads_2d = hasattr(config, "columns") or getattr(config, "read", None) == "direct"
    messages = _MESSAGE * weights * product.bits / 16 + (_MESSAGE_2D if reads_2d else _MESSAGE) * inputs
    issue = dpas + decoding + messages
    # Without a pipeline, the compiler moves each read down to its use, and so waits about once for each tap.
    waits = 1 if config.pipeline else product.taps
    wait = max(L2_CLOCKS, MEMORY_CLOCKS - config.prefetch * (issue + L2_CLOCKS))
    sums = product.slices * product.lines * product.pixels
    results, joining = sums / product.split, _PARTIAL_SUM * sums * (product.split > 1)
    clocks = START_CLOCKS + MEMORY_CLOCKS + turns * (issue + waits * wait) + joining + _RESULT * results
    busy = turns * (max(dpas, decoding) + messages / 2) + _RESULT_BUSY * results + joining / 4

    weight_bytes, input_bytes = turns * weights * lanes * product.bits * 2, turns * inputs * ROWS * STEP_BYTES
    stored = results * lanes * 2
    from_l2 = weight_bytes / config.team + input_bytes / config.gang + stored
    work_group = config.team * config.gang * config.split
    return ThreadCost(work_group, clocks, busy, weight_bytes + input_bytes + stored, from_l2, before)
