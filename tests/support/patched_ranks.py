"""Two ranks train under DistributedDataParallel and a patched Inductor, beside a stock model."""

import copy
import gc
import sys
from functools import partial

import torch
from torch import distributed

from .blocks import Block
from .compiling import inductor_without_code_generation
from .layers import SHAPE, ours, step


def train(rank):
    stock = Block(lambda: torch.nn.Conv2d(6, 6, 1, bias=False))
    # With such small buckets, Dynamo splits the graph.
    wrap = partial(torch.nn.parallel.DistributedDataParallel, bucket_cap_mb=1e-4)
    model, stock = map(wrap, (copy.deepcopy(stock), stock))
    torch.manual_seed(rank)
    torch.distributed._DEFAULT_FIRST_BUCKET_BYTES = 100
    with inductor_without_code_generation() as counts, ours.patch_inductor():
        compiled = torch.compile(model)
        for x, dy in torch.randn(2, 2, *SHAPE):
            got, expected = step(compiled, x, dy), step(stock, x, dy)
            torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)
    assert len(counts) > 1
    sys.stdout.write(f"{sum(counts)} norms were ours\n")


def main(rank, store):
    distributed.init_process_group("gloo", f"file://{store}", world_size=2, rank=rank)
    # The models go first: if DDP frees the group, it holds the GIL that gloo's thread waits for.
    train(rank)
    gc.collect()
    distributed.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.spawn(main, sys.argv[1:], nprocs=2)
