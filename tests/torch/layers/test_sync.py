"""`SyncBatchNorm` in real processes. `support.ranks` has the checks, which share one start."""

import os
import pickle
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress

import pytest

from ...support import ROOT, long_run

pytest.importorskip("torch")

from ...support.ranks.__main__ import checks_for

PATIENCE = 300  # seconds


def run_ranks(folder, backend, device, size):
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    command = [sys.executable, "-m", "tests.support.ranks", folder, backend, device, str(size)]
    with ExitStack() as stack:
        processes = []
        for rank in range(size):
            log = stack.enter_context((folder / f"{rank}.log").open("w"))
            process = subprocess.Popen(
                [*command, str(rank)], cwd=ROOT, env=environment, stdout=log, stderr=log
            )
            stack.callback(process.wait)
            stack.callback(process.kill)
            processes.append(process)
        with suppress(subprocess.TimeoutExpired):  # the reports say where they were
            for process in processes:
                process.wait(PATIENCE)
    return [process.returncode for process in processes]


@pytest.mark.parametrize(
    ("backend", "device", "size"),
    [
        *(("gloo", "cpu", size) for size in ((2, 3) if long_run() else (3,))),
        pytest.param("gloo", "cuda", 2, marks=pytest.mark.gpu),
        pytest.param("nccl", "cuda", 1, marks=pytest.mark.gpu),
        pytest.param("nccl", "cuda", 2, marks=[pytest.mark.gpu, pytest.mark.optional]),
    ],
)
def test_ranks(torch, tmp_path, backend, device, size):
    if backend == "nccl" and torch.cuda.device_count() < size:
        pytest.skip(f"NCCL needs {size} GPUs")
    statuses = run_ranks(tmp_path, backend, device, size)
    faults, skipped = [], set()
    for rank, status in enumerate(statuses):
        report = tmp_path / f"{rank}.pickle"
        outcomes = pickle.loads(report.read_bytes()) if report.exists() else {}
        for name in checks_for(backend):
            if (outcome := outcomes.get(name, "did not finish")) == "skipped":
                skipped.add(name)
            elif outcome != "passed":
                faults.append(f"rank {rank}, {name}: {outcome}")
                break
        if status:
            log = (tmp_path / f"{rank}.log").read_text()
            faults.append(f"rank {rank} ended with {status}:\n{log}")
    if faults:
        pytest.fail("\n".join(faults), pytrace=False)
    if skipped:
        pytest.skip(f"the rest passed, but a library is missing for {sorted(skipped)}")
