import pytest


@pytest.fixture(autouse=True)
def _nothing_is_compiled_yet(torch):
    torch.compiler.reset()
