"""This GPU stands in for older cards: it runs their PTX, as planned for their limits."""

from functools import cache
from unittest import mock

import pytest

from nbnorm.backends import CudaBackend
from nbnorm.kernels.gpu.runtime import launcher
from nbnorm.testing.arrays.transfer import LAYOUTS
from nbnorm.testing.oracle.cases import Case

from ..support import Runner, varied
from ..support.cards import CARDS

pytestmark = pytest.mark.gpu


class OlderGpu(launcher.Gpu):
    def __init__(self, card):
        super().__init__(0)
        own = self.props
        self._own_arch, self._has_pdl = own.arch, False
        self.props = card._make(map(min, card, own))

    def _load(self, variant):
        with mock.patch.object(launcher, "cubin", self._assemble):
            return super()._load(variant)

    def _assemble(self, variant, arch):
        from nbnorm.kernels.gpu.codegen.compiler import assemble, to_ptx

        return assemble(to_ptx(variant, arch), variant.registers, self._own_arch, False).cubin


@cache
class OlderBackend(CudaBackend):
    def __init__(self, card):
        super().__init__()
        self._gpu = OlderGpu(CARDS[card])

    def launcher(self, plan):
        return self._gpu


@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        ((8, 64, 56, 56), "bfloat16", {"activation": "silu"}),
        ((32, 96, 7, 7), "float16", {"activation": "relu", "residual": True}),
    ],
    ids=["large planes", "small planes"],
)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("card", ["T4", "RTX 4090"])
def test_the_three_norms(card, layout, shape, dtype, options):
    x = LAYOUTS[layout](varied(shape, dtype))
    for groups in (None, 8, shape[1]):
        Runner(OlderBackend(card)).check(Case.around(x, num_groups=groups, **options))
