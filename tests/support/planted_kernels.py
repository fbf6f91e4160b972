"""Copies of `kernels/plain.py` with a fault that people make, and with changes that are right."""

# ruff: noqa: E501

import json
from pathlib import Path
from typing import NamedTuple

from . import ROOT

PLAIN = (ROOT / "kernels/plain.py").read_text()


class Change(NamedTuple):
    kernel: str  # one that it affects
    old: str  # its first occurrence is replaced
    new: str
    checks: str = ""  # one of them finds it

    def written_to(self, folder):
        assert self.old in PLAIN
        (path := folder / "mine.py").write_text(PLAIN.replace(self.old, self.new, 1))
        return path


def _between(start, end):
    return PLAIN[(first := PLAIN.index(start)) : PLAIN.index(end, first)]


MEAN, VARIANCE, NORMALIZE = "fast_mean_kernel", "fast_variance_kernel", "normalize_kernel"
TREE = _between("    sums = cuda.shared", "\n\n\n")
STORE_MEAN = _between("        total = block_sum(total)", "\n\n\n")
SQUARES = _between("        total, centre = ", "        total = block_sum")
SHUFFLES = """    sums, thread = cuda.shared.array(32, np.float64), cuda.threadIdx.x
    for distance in (16, 8, 4, 2, 1):
        other = cuda.shfl_down_sync(0xFFFFFFFF, value, distance)
        if cuda.laneid + distance < 32 and thread + distance < cuda.blockDim.x:
            value += other
    if cuda.laneid == 0:
        sums[thread // 32] = value
    cuda.syncthreads()
    total = 0.0
    for warp in range((cuda.blockDim.x + 31) // 32):
        total += sums[warp]
    cuda.syncthreads()
    return total"""
WARP_TAIL = TREE.replace(
    "        cuda.syncthreads()\n        active",
    "        if half > 32:\n            cuda.syncthreads()\n        WARP\n        active",
).replace("    total = sums[0]", "    cuda.syncthreads()\n    total = sums[0]")

FAULTS = {
    "a dropped tail": Change(MEAN, "range(whole, len(values))", "range(0)", "float64"),
    "a tail dropped only after a whole eight": Change(
        MEAN, "range(whole, len(values))", "range(0 if whole else len(values))", "float64"
    ),
    "rows divided with no remainder": Change(
        NORMALIZE, "(rows + down - 1) // down", "max(rows // down, 1)", "float64"
    ),
    "at most 1,024 columns": Change(
        MEAN, "range(column, columns, across)", "range(column, min(columns, 1024), across)", "float64"
    ),
    "no grid-stride loop": Change(
        MEAN, "x.shape[1], cuda.gridDim.x)", "min(x.shape[1], cuda.blockIdx.x + 1))", "float64"
    ),
    "no test of the block's filter": Change(
        MEAN, "x, x.shape[1], cuda.gridDim.x)", "x, max(x.shape[1], cuda.gridDim.x), cuda.gridDim.x)", "memory"
    ),
    "no first barrier": Change(MEAN, "value\n    cuda.syncthreads()", "value", "race"),
    "no barrier in the tree": Change(MEAN, "        cuda.syncthreads()\n        a", "        a", "race"),
    "no last barrier": Change(MEAN, "cuda.syncthreads()  # the next", "# the next", "race"),
    "no barrier within a warp": Change(MEAN, TREE, WARP_TAIL.replace("WARP", "pass"), "race"),
    "a barrier in a branch": Change(
        MEAN, "half]\n        cuda.sync", "half]\n            cuda.sync", "race barrier"
    ),
    "a barrier that one thread skips": Change(
        MEAN, "value\n    cuda.syncthreads()", "value\n    if thread:\n        cuda.syncthreads()", "barrier race"
    ),
    "a block that is a power of two": Change(
        MEAN, "(active + 1) // 2\n        if thread + half < active", "active // 2\n        if thread < half", "float64"
    ),
    "a block of whole warps": Change(
        MEAN, TREE, SHUFFLES.replace(" and thread + distance < cuda.blockDim.x", ""), "float64"
    ),
    "shared memory for 512 threads": Change(MEAN, "array(MOST_THREADS", "array(512", "memory"),
    "a float32 tree": Change(MEAN, "MOST_THREADS, np.float64", "MOST_THREADS, np.float32", "float64"),
    "a float32 sum of squares": Change(
        VARIANCE,
        SQUARES,
        """        total, centre = np.float32(0), np.float32(mean[f])
        for i in positions:
            for value in x[samples, f, i]:
                total += np.float32(value) * np.float32(value - 2 * centre) + centre * centre
""",
        "float64",
    ),
    "an output read before it is set": Change(MEAN, "mean[f] = total", "mean[f] += total", "float64"),
    "an update that overwrites": Change(
        "backward_bias_kernel", "bias_updates[f] += ", "bias_updates[f] = ", "float64"
    ),
    "every thread updates": Change(
        "backward_scale_kernel", "== 0:\n            scale_updates", ">= 0:\n            scale_updates", "race"
    ),
    "a wrong divisor": Change(VARIANCE, "(count(x) - ddof)", "count(x)", "float64"),
    "a wrong divisor in one term": Change(
        "normalize_delta_kernel", "delta[f]) / count(x)", "delta[f]) / max(count(x) - 1, 1)", "float64"
    ),
    "eps outside the root": Change(
        NORMALIZE, "/ math.sqrt(np.float64(variance) + eps)", "/ (math.sqrt(variance) + eps)", "float64"
    ),
    "a clamped scale": Change("scale_bias_kernel", "i], scales[f]", "i], min(scales[f], 100)", "float64"),
    "a 16-bit index": Change(NORMALIZE, "divmod(element, ", "divmod(element & 0xFFFF, ", "float64 race"),
    "a write past the output": Change(MEAN, "mean[f] = total", "mean[f + 1] = total", "memory"),
    "a write to an input": Change(VARIANCE, "variance[f] = ", "variance[f] = mean[f] = ", "memory"),
    "float atomics": Change(
        "backward_bias_kernel",
        "total = block_sum(total)\n        if cuda.threadIdx.x == 0:\n            bias_updates[f] += total",
        "cuda.atomic.add(bias_updates, f, total)",
        "repeat",
    ),
    "a warp's barrier that names one lane": Change(
        MEAN, TREE, WARP_TAIL.replace("WARP", "cuda.syncwarp(1 << cuda.laneid)"), "race"
    ),
    "a sum over the block in both branches": Change(
        MEAN, "total = block_sum(total)", "total = block_sum(total) if len(positions) and samples.start < len(x) else block_sum(0.0)", "barrier"
    ),
    "bounds below the block": Change(MEAN, "jit(**BOUNDS)", "jit(launch_bounds=256)", "launch"),
    "a signature for a flat tensor": Change(MEAN, "jit(**BOUNDS)", 'jit("void(f4[:], f4[:])")', "launch"),
    "a loop that never ends": Change(MEAN, "while active > 1", "while active > 0", "hang"),
}  # fmt: skip

RIGHT = {
    "shuffles": Change(MEAN, TREE, SHUFFLES),
    "syncwarp": Change(MEAN, TREE, WARP_TAIL.replace("WARP", "cuda.syncwarp()")),
    "every thread stores the total": Change(
        MEAN, STORE_MEAN, "        mean[f] = block_sum(total) / count(x)"
    ),
    "a sum that starts as an integer": Change(MEAN, "whole = np.float64(0)", "whole = 0"),
    "a float32 that a call promotes": Change(
        MEAN,
        "total = np.float64(0)\n        for i in positions:\n            total += thread_sum(x[samples, f, i])",
        "total = np.float32(0)\n        for i in positions:\n            total += float(thread_sum(x[samples, f, i]))",
    ),
    "a discarded division by zero": Change(
        MEAN, "    return total\n", "    return (total, 0 / whole)[0]\n"
    ),
    "a signature": Change(
        MEAN,
        "@cuda.jit(**BOUNDS)",
        '@cuda.jit(["void(f4[:, :, ::1], f4[::1])", "void(f8[:, :, ::1], f8[::1])"])',
    ),
    "threads that end early": Change(
        NORMALIZE,
        "    samples, elements = grid_share(x)",
        "    if cuda.grid(1) >= x.size:\n        return\n    cuda.syncthreads()\n"
        "    samples, elements = grid_share(x)",
    ),
    "libdevice": Change(
        NORMALIZE,
        "np.float64(1) / math.sqrt(np.float64(variance) + eps)",
        "libdevice.rsqrt(np.float64(variance) + eps)\n\n\nfrom numba.cuda import libdevice",
    ),
}


def simulate(folder, seeds, examples):
    """What the simulator makes of each change under each seed. It takes this process over."""
    from nbnorm.testing.plain.problem import DTYPES
    from nbnorm.testing.plain.worker import Task, serve

    found = {}
    for name, change in (FAULTS | RIGHT).items():
        for seed in range(seeds):
            file, news = str(change.written_to(Path(folder))), []
            task = Task(file, "simulator", [change.kernel], DTYPES, seed=seed, examples=200)
            serve(task if change.checks else task._replace(examples=examples), news.append)
            finding = news[-1].finding
            found.setdefault(name, []).append(finding.check if finding else news[-1].skipped)
    print(json.dumps(found))
