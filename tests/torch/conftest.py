from functools import partial
from types import SimpleNamespace

import pytest

from nbnorm.kernels.cpu.passes import CpuPasses
from nbnorm.kernels.errors import LaunchTooLarge


@pytest.fixture(autouse=True)
def _seed(torch):
    torch.manual_seed(0)


@pytest.fixture
def card(torch, monkeypatch, no_plans):
    """Passes the CPU off as a GPU, so that its plans are replayed."""
    from nbnorm.torch.ops import launches, replay

    card = SimpleNamespace(is_small=False, repeats=0)
    load, replay_of = CpuPasses.load, replay.replay_of

    def load_if_it_fits(passes, launch):
        start = load(passes, launch)

        def start_if_it_fits(*arguments):
            if passes.plan.cooperative and card.is_small:
                raise LaunchTooLarge
            start(*arguments)

        return start_if_it_fits

    def counted(repeat, arguments):
        results = repeat(arguments)
        card.repeats += results is not None
        return results

    def empty(shape, strides, dtype):
        return torch.empty_strided(shape, strides, dtype=dtype)

    monkeypatch.delenv("NBNORM_COOPERATIVE", raising=False)
    monkeypatch.setattr(CpuPasses, "load", load_if_it_fits)
    monkeypatch.setattr(launches, "replay_of", lambda *plan: partial(counted, replay_of(*plan)))
    monkeypatch.setattr(launches, "_gpu_of", lambda tensor: -1)
    monkeypatch.setattr(launches, "current_device", lambda: -1)
    monkeypatch.setattr(replay, "current_stream", lambda device: 0)
    monkeypatch.setattr(replay, "empty_on_cuda", empty)
    return card


@pytest.fixture
def repeating(device, request):
    if device == "cpu":
        request.getfixturevalue("card")
    return device


@pytest.fixture
def counts(torch):
    """Inductor generates no code. It counts our operators in each graph that it is given."""
    from ..support.compiling import inductor_without_code_generation

    torch.compiler.reset()
    with inductor_without_code_generation() as counts:
        yield counts
