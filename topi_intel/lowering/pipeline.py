"""The TIR pipeline: TVM's own passes, with the sub-group passes among them."""

from __future__ import annotations

from collections.abc import Callable

import tvm
from tvm import s_tir, tirx
from tvm.ir.transform import Pass

from ..ir import collect
from .addresses import ReadThreadsOnce, SplitAddresses
from .bfloat16 import LowerBfloat16
from .block_2d import LowerBlock2d
from .block_io import LowerBlockIO
from .compacting import CompactBuffers
from .dpas import VerifyOperands
from .epilogues import ReadBeforeStores
from .even_threads import PairOddWorkGroups
from .extremes import StartAtInfinity
from .functions import InlineFunctions
from .halves import FuseHalfSums
from .indices import JoinIndices
from .lanes import is_call
from .lets import SealLets
from .prefetch import InsertPrefetches
from .prelude import AttachPrelude
from .private import ShrinkPrivateArrays
from .rolling import RollEpilogues
from .scalars import CountToEnd, DescribeThreads, UnbranchReads
from .sharing import LowerLaneSharing, SubGroupBarriers
from .small_integers import KeepSmallIntegers
from .spreading import SpreadLoops
from .unrolling import LeaveLoopsToDriver
from .words import LowerWords


def _LowerAllreduce() -> Pass:
    """Within what it takes for a warp, TVM's pass puts barriers under a thread's condition, which OpenCL forbids."""

    def transform(func: tirx.PrimFunc, _module: tvm.IRModule, _context: object) -> tirx.PrimFunc:
        target = func.attrs["target"]
        unwarped = func.with_attr("target", tvm.target.Target({**target.export(), "thread_warp_size": 1}))
        lowered = s_tir.transform.LowerThreadAllreduce()(tvm.IRModule({"main": unwarped}))
        return lowered["main"].with_attr("target", target)

    return tirx.transform.prim_func_pass(transform, opt_level=0, name="topi_intel.LowerAllreduce")


def _unless_synchronised(step: Pass) -> Pass:
    """A pass that skips a function with barriers of its own.

    Arrays that TVM lays over each other would need more barriers, and it would add them for each lane's own slots too.
    """

    def transform(func: tirx.PrimFunc, _module: tvm.IRModule, _context: object) -> tirx.PrimFunc:
        own = any(is_call(each.value, "tvm_storage_sync") for each in collect(func.body, tirx.Evaluate))
        return func if own else step(tvm.IRModule({"main": func}))["main"]

    return tirx.transform.prim_func_pass(transform, opt_level=0, name=step.info.name)


def _for_device(step: Pass) -> Pass:
    """A pass that skips the host's own functions, in which TVM's virtual machine works out symbolic shapes."""

    def transform(module: tvm.IRModule, _context: object) -> tvm.IRModule:
        on_device = tirx.transform.Filter(lambda func: func.attrs["target"].kind.name not in ("llvm", "c"))
        result = module.clone()
        result.update(step(on_device(module.clone())))
        return result

    return tvm.transform.module_pass(transform, opt_level=0, name=step.info.name)


def to_kernels(block_io: bool = True) -> Pass:
    """From scheduled functions with a bound target to host functions and the kernels that they launch."""
    blocks, flat = s_tir.transform, tirx.transform
    passes = [
        JoinIndices(),
        _for_device(SealLets()),
        blocks.CanonicalizeLoop(),
        blocks.LowerCrossThreadReduction(),
        blocks.LowerInitBlock(),
        blocks.PlanAndUpdateBufferAllocationLocation(),
        blocks.ConvertBlocksToOpaque(),
        blocks.LiftThreadBinding(),
        blocks.ManifestSharedMemoryLocalStage(),
        CompactBuffers(),
        blocks.LowerAutoCopy(),
        blocks.UnifyThreadBinding(),
        blocks.LowerMatchBuffer(),
        flat.StmtSimplify(),
        blocks.InjectSoftwarePipeline(),
        blocks.LowerOpaqueBlock(),
        flat.FlattenBuffer(),
        flat.NarrowDataType(32),
        blocks.LoopPartition(),
        flat.VectorizeLoop(),
        blocks.InjectVirtualThread(),
        blocks.InjectDoubleBuffer(),
        _for_device(LowerLaneSharing()),
        _for_device(ShrinkPrivateArrays()),
        _unless_synchronised(flat.StorageRewrite()),
        _for_device(LowerWords()),
        _for_device(FuseHalfSums()),
        blocks.HoistIfThenElse(),
        flat.VerifyMemory(),
        flat.AnnotateEntryFunc(),
        _unless_synchronised(blocks.ThreadSync("shared")),
        _for_device(_LowerAllreduce()),
        StartAtInfinity(),
        _for_device(SubGroupBarriers()),
        InsertPrefetches(),
        _for_device(LowerBlock2d()),
        # Unrolling comes late, so that the passes above see short functions.
        _for_device(RollEpilogues()),
        _for_device(LeaveLoopsToDriver()),
        flat.UnrollLoop(),
        blocks.RenormalizeSplitPattern(),
        flat.StmtSimplify(),
        flat.RemoveNoOp(),
        blocks.RewriteUnsafeSelect(),
        _for_device(ReadBeforeStores()),
        _for_device(LowerBlockIO(block_io)),
        _for_device(UnbranchReads()),
        _for_device(VerifyOperands()),
        _for_device(SpreadLoops()),
        _for_device(PairOddWorkGroups()),
        flat.SplitHostDevice(),
    ]
    return tvm.transform.Sequential(passes, name="topi_intel.to_kernels")


def finish_kernels() -> Pass:
    """From kernels to what TVM's OpenCL code generator prints."""
    passes = [
        SplitAddresses(),
        LowerBfloat16(),
        InlineFunctions(),
        tirx.transform.LowerIntrin(),
        ReadThreadsOnce(),
        DescribeThreads(),
        KeepSmallIntegers(),
        CountToEnd(),
        AttachPrelude(),
    ]
    return tvm.transform.Sequential(passes, name="topi_intel.finish_kernels")


def tir_pipeline() -> tuple[Pass, Callable[[], Pass], Callable[[], Pass]]:
    """The pipeline in the form that `tvm.tirx.build` takes."""
    finish_host = tirx.get_tir_pipeline("s_tir")[1]
    return tvm.transform.Sequential([to_kernels(), tirx.transform.MakePackedAPI()]), finish_host, finish_kernels
