"""Calls on a crowded GPU must give the bits of the same calls made one at a time.

    python -m tests.stress.crowding SCENARIO cupy|torch

Each caller has data of its own in each round, so that a record from the wrong call would show.
"""

import faulthandler
import select
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from threading import Barrier

import cupy
import numpy as np

import nbnorm
from nbnorm.kernels.tensor.array import as_array
from nbnorm.kernels.tensor.context import context_of
from nbnorm.testing.arrays.transfer import LAYOUTS, to_device

from ..support import ROOT, normal

HANG_SECONDS = 90
SEATS, SHIFTS, ROUNDS = 8, 4, 24
TENSORS = {  # the first two want the whole card, and in all but the last blocks wait for others
    "nchw_persistent": ((64, 32, 56, 56), "float32", "nchw"),
    "nhwc_persistent": ((64, 32, 56, 56), "float16", "nhwc"),
    "ragged": ((64, 24, 27, 27), "float16", "nchw"),
    "group norm": ((4, 32, 128, 128), "float32", "nchw"),
    "instance norm": ((4, 32, 128, 128), "float16", "nhwc"),
    "split": ((63, 5, 27, 27), "float32", "nhwc"),
}
GROUPS = {"group norm": 4, "instance norm": 32}
RESULTS = "y", "dx", "dweight", "dbias", "running_mean", "running_var", "num_batches_tracked"
KERNELS = """
extern "C" __global__ void digest(
    const unsigned short* words, long long count, unsigned long long* total
) {
    unsigned long long own = 0;
    for (long long i = blockIdx.x * 256 + threadIdx.x; i < count; i += gridDim.x * 256)
        own += (words[i] + 1ull) * ((2 * i + 1) * 0x9E3779B97F4A7C15ull);
    if (own) atomicAdd(total, own);
}
extern "C" __global__ void idle(long long cycles) {
    for (long long start = clock64(); clock64() - start < cycles;) {}
}
"""


@cache
def kernel(name):
    return cupy.RawKernel(KERNELS, name)


class GroupNorm:
    def __init__(self, groups, channels):
        self.groups, self.parameters = groups, [to_device(normal(channels, seed=s)) for s in (1, 2)]

    def forward(self, x):
        return nbnorm.group_norm(x, self.groups, *self.parameters)

    backward = staticmethod(nbnorm.group_norm_backward)


class OnCuPy:
    put = staticmethod(to_device)

    def stream(self):
        return cupy.cuda.Stream(non_blocking=True)

    def using(self, stream):
        return stream

    def layer(self, channels, groups):
        if groups:
            return GroupNorm(groups, channels)
        return nbnorm.BatchNorm(channels, device="cuda", momentum=None)

    def step(self, layer, x, dy):
        y, saved = layer.forward(x)
        gradients = layer.backward(dy, saved)
        return y, gradients.dx, gradients.dweight, gradients.dbias

    def capture(self, stream, work):
        with stream:
            stream.begin_capture()
            results = work()
            graph = stream.end_capture()
        return lambda: graph.launch(stream), results


class OnTorch:
    def __init__(self):
        import torch

        self.torch, self.stream, self.using = torch, torch.cuda.Stream, torch.cuda.stream

    def put(self, host):
        return self.torch.from_numpy(host).cuda()

    def layer(self, channels, groups):
        if groups:
            return nbnorm.torch.GroupNorm(groups, channels).cuda()
        return nbnorm.torch.BatchNorm2d(channels, momentum=None).cuda()

    def step(self, layer, x, dy):
        x = x.detach().requires_grad_()
        y = layer(x)
        assert "Nbnorm" in y.grad_fn.name(), "torch's own norm ran"
        return y.detach(), *self.torch.autograd.grad(y, (x, layer.weight, layer.bias), dy)

    def capture(self, stream, work):
        graph = self.torch.cuda.CUDAGraph()
        with self.torch.cuda.graph(graph, stream=stream):
            results = work()
        return graph.replay, results


class Caller:
    """Layers and a stream. It adds a digest of each result to `digests`, and never waits."""

    def __init__(self, library, inputs, stream, seat):
        self.library, self.inputs, self.stream, self.seat = library, inputs, stream, seat
        self.layers = [library.layer(TENSORS[name][0][1], GROUPS.get(name)) for name in TENSORS]
        self.digests = to_device(np.zeros((len(TENSORS), len(RESULTS)), np.int64))

    def play(self, round_number):
        first, made = self.seat + round_number % SHIFTS, []
        with self.library.using(self.stream):
            for layer, (x, dy) in zip(self.layers, self.inputs, strict=True):
                samples = slice(first, first + len(x) - SEATS - SHIFTS)
                made += self.library.step(layer, x[samples], dy[samples])
                made += [getattr(layer, name, None) for name in RESULTS[4:]]
            arrays = {slot: as_array(a, "result") for slot, a in enumerate(made) if a is not None}
            for slot, array in arrays.items():
                words = array.address, array.layout.span[1] // 2, self.digests.data.ptr + 8 * slot
                with context_of(array) as place, place.computing():
                    kernel("digest")((64,), (256,), tuple(map(np.int64, words)))
        return made


class Crowd:
    def __init__(self, library_name):
        self.library_name = library_name
        self.library = {"cupy": OnCuPy, "torch": OnTorch}[library_name]()
        self.streams = [self.library.stream() for _ in range(SEATS)]
        self.inputs = [
            [self._input(*tensor, seed) for seed in (1, 2)] for tensor in TENSORS.values()
        ]
        self.expected = []
        for caller in self.callers(SEATS):
            for round_number in range(ROUNDS):
                caller.play(round_number)
                wait()
            self.expected.append(caller.digests.get())
        assert len({digests[0, 0] for digests in self.expected}) == SEATS, "digests must differ"

    def _input(self, shape, dtype, layout, seed):
        host = normal((shape[0] + SEATS + SHIFTS, *shape[1:]), dtype, seed)
        return self.library.put(LAYOUTS[layout](host))

    def callers(self, count):
        made = [Caller(self.library, self.inputs, self.streams[i], i) for i in range(count)]
        wait()
        return made

    def check(self, callers):
        wait()
        wrong = [
            f"caller {caller.seat}, {list(TENSORS)[tensor]}, {RESULTS[result]}"
            for caller in callers
            for tensor, result in np.argwhere(caller.digests.get() != self.expected[caller.seat])
        ]
        assert not wrong, f"these differ from a serial run's: {wrong}"


def wait():
    cupy.cuda.Device().synchronize()


def in_eight_threads(crowd):
    callers, together = crowd.callers(SEATS), Barrier(SEATS)

    def play(caller):
        cupy.cuda.runtime.setDevice(caller.digests.device.id)
        together.wait()
        for round_number in range(ROUNDS):
            caller.play(round_number)

    with ThreadPoolExecutor(SEATS) as pool:
        list(pool.map(play, callers))
    crowd.check(callers)


def beside_a_long_kernel(crowd):
    """Each of its blocks takes all of an SM's shared memory, so that no other fits there."""
    callers, card, idle = crowd.callers(2), cupy.cuda.Device().attributes, kernel("idle")
    idle.max_dynamic_shared_size_bytes = room = card["MaxSharedMemoryPerBlockOptin"]
    blocks, stream = card["MultiProcessorCount"] * 7 // 8, cupy.cuda.Stream(non_blocking=True)
    for round_number in range(ROUNDS):
        with stream:
            idle((blocks,), (1024,), (np.int64(50_000_000),), shared_mem=room)
        for caller in callers:
            caller.play(round_number)
        wait()
    crowd.check(callers)


def beside_a_second_process(crowd):
    command = [sys.executable, "-m", __spec__.name, "until_input_ends", crowd.library_name]
    with subprocess.Popen(
        command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as other:
        assert other.stdout.readline(), "the second process did not start"
        for _ in range(2):
            in_eight_threads(crowd)
        other.communicate()
    assert other.returncode == 0, "the second process failed"


def until_input_ends(crowd):
    print("started", flush=True)
    while not select.select([sys.stdin], [], [], 0)[0]:
        as_two_graphs(crowd)  # which keep the card busier than Python can


def as_two_graphs(crowd):
    callers = crowd.callers(2)
    captured = [
        crowd.library.capture(each.stream, lambda c=each: [c.play(n) for n in range(SHIFTS)])
        for each in callers
    ]
    for _ in range(ROUNDS // SHIFTS):
        for caller, (replay, _results) in zip(callers, captured, strict=True):
            with crowd.library.using(caller.stream):
                replay()
    crowd.check(callers)


if __name__ == "__main__":
    faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
    scenario, library_name = sys.argv[1:]
    globals()[scenario](Crowd(library_name))
    print("same bits")
