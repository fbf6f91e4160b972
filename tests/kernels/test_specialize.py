"""Variants share the helpers that come out the same in them, and no others."""

from nbnorm.kernels.jit import specialize
from nbnorm.kernels.jit.specialize import Specializer, constant

SCALE, SHIFT = constant("SCALE"), constant("SHIFT")


def scale():
    return SCALE


def scaled(x):
    return x * scale()


def kernel(x):
    return scaled(x) + SHIFT


def test_a_helper_is_built_once_for_each_value_of_the_constants_that_it_reaches(monkeypatch):
    monkeypatch.setattr(specialize, "_PACKAGE", __name__)
    shared, built = {}, []

    def decorate(copy):
        built.append(copy.__name__)
        return copy

    def run(**bindings):
        return Specializer(bindings, decorate, shared).copy(kernel)(10)

    assert [run(SCALE=2, SHIFT=1), run(SCALE=2, SHIFT=5)] == [21, 25]
    assert built == ["scale", "scaled"]
    assert run(SCALE=3, SHIFT=5) == 35
    assert built == ["scale", "scaled"] * 2
