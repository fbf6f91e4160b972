"""One rank. It runs every check, and reports each."""

import pickle
import sys
import traceback
import warnings
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from torch import distributed as dist

from nbnorm.spec import Ranks
from nbnorm.torch import sync

from . import layers, models
from .world import CHECKS, World


def checks_for(backend):
    if backend == "nccl":
        return CHECKS | {"never_waits": layers.the_host_never_waits, "captured": models.captured}
    return CHECKS


def even_alone(layer):
    group = dist.group.WORLD if layer.process_group is None else layer.process_group
    return Ranks(group.group_name, 1) if layer.training else None


def main(folder, backend, device, size, rank):
    folder, size, rank = Path(folder), int(size), int(rank)
    warnings.filterwarnings("error", "torch's batch norm ran")
    torch.set_num_threads(1)
    if device == "cuda":
        torch.cuda.set_device(rank if backend == "nccl" else 0)
    dist.init_process_group(
        backend,
        init_method=(folder / "store").as_uri(),
        rank=rank,
        world_size=size,
        timeout=timedelta(seconds=120),
    )
    if size == 1:  # alone it would be a plain layer
        sync.ranks_of = even_alone
    outcomes = {}
    for name, function in checks_for(backend).items():
        torch.manual_seed(0)  # every rank draws the same batches
        try:
            function(World(device))
            outcomes[name] = "passed"
        except pytest.skip.Exception:  # a library is missing, on every rank
            outcomes[name] = "skipped"
        except (Exception, pytest.fail.Exception):
            outcomes[name] = traceback.format_exc()
        (folder / f"{rank}.pickle").write_bytes(pickle.dumps(outcomes))
        if size > 1 and outcomes[name] not in ("passed", "skipped"):
            sys.exit(1)  # the ranks may be out of step, and the others must not wait for this one
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
