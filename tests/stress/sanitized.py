"""What runs under compute-sanitizer: the workload of one dtype, or a tool's planted fault."""

import faulthandler
import sys
import traceback

import cupy
import numpy as np

from nbnorm.backends import CudaBackend
from nbnorm.kernels.gpu.runtime.launcher import gpu
from nbnorm.testing.arrays.transfer import context_is_lost, to_device

from ..support import Runner
from .sanitize import LAUNCHED, PASSED, STARTED

VALUES = 63
PLANTED = """
extern "C" __global__ void memcheck(float* out) {  // one value past the end
    out[threadIdx.x] = 1;
}
extern "C" __global__ void racecheck(float* out) {  // no barrier between two warps
    volatile __shared__ float smem[64];
    smem[threadIdx.x] = threadIdx.x;
    float other = smem[63 - threadIdx.x];
    if (threadIdx.x < 63) out[threadIdx.x] = other;
}
extern "C" __global__ void synccheck(float* out) {  // a thread that the barrier's mask leaves out
    volatile __shared__ float smem[32];
    unsigned members = __ballot_sync(~0u, threadIdx.x < 8);
    if (threadIdx.x < 9) {
        smem[threadIdx.x] = out[threadIdx.x];
        __syncwarp(members);
        out[threadIdx.x] = smem[8 - threadIdx.x];
    }
}
"""


def plant(tool):
    out = to_device(np.zeros(VALUES, np.float32))
    cupy.RawKernel(PLANTED, tool)((1,), (VALUES + 1,), (out,))
    cupy.cuda.Device().synchronize()


def work(dtype):
    """Returns whether every result was right."""
    from .workload import trials  # slow to import, and a planted fault can do without

    right = True
    for name, policy, run in trials(dtype):
        print(STARTED, name, flush=True)
        try:
            run(Runner(CudaBackend(policy)))()
            print(PASSED, name)
        except Exception:
            right = False
            print(f"failed: {name}\n{traceback.format_exc(limit=-3)}")
            if context_is_lost():
                break
    for variant in gpu(cupy.cuda.Device().id)._functions:  # each is loaded for its first launch
        print(LAUNCHED, variant.name)
    return right


if __name__ == "__main__":
    faulthandler.enable()
    cupy.cuda.set_allocator(None)  # inside a pool's block, memcheck sees no stray access
    kind, which = sys.argv[1:]
    if kind == "planted":
        plant(which)
    elif not work(which):
        sys.exit(1)
