"""pyproject.toml declares what the code imports, and bounds what it reaches into."""

import ast
import sys
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from .support import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
OURS = {"bench", "examples", "kernels", "nbnorm", "tests"}
DISTRIBUTIONS = {  # where the name is not the module's
    "cuda.bindings": "cuda-bindings",
    "cuda.core": "cuda-core",
    "cuda.pathfinder": "cuda-pathfinder",
    "cupy": "cupy-cuda{major}x",
    "numba.cuda": "numba-cuda",
    "sklearn": "scikit-learn",
}
REACHED_INTO = {"cuda-core", "cupy-cuda{major}x", "llvmlite", "numba", "numba-cuda"}


def declared(*extras):
    lines = [*PROJECT["dependencies"], *(line for extra in extras for line in EXTRAS[extra])]
    return {canonicalize_name(found.name): found for found in map(Requirement, lines)}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def distributions(paths, major):
    for parts in {tuple(name.split(".")) for path in paths for name in imported(path)}:
        if parts[0] not in sys.stdlib_module_names | OURS:
            name = DISTRIBUTIONS.get(".".join(parts[:2])) or DISTRIBUTIONS.get(parts[0], parts[0])
            yield canonicalize_name(name.format(major=major))


@pytest.mark.parametrize("major", [12, 13])
@pytest.mark.parametrize(
    ("folder", "extras"),
    [
        ("kernels", []),
        ("nbnorm", ["torch"]),
        ("bench", ["bench"]),
        ("examples", ["bench", "test"]),
        ("tests", ["bench", "test", "test-models"]),
    ],
)
def test_every_import_is_declared(folder, extras, major):
    needed = set(distributions((ROOT / folder).rglob("*.py"), major))
    assert needed
    assert not needed - declared(f"cu{major}", *extras).keys()


def test_the_cpu_kernels_and_the_commands_need_no_extra():
    paths = [*ROOT.glob("kernels/cpu/*.py"), *ROOT.glob("nbnorm/cli/**/*.py")]
    assert set(distributions(paths, 13)) <= declared().keys()


@pytest.mark.parametrize("major", [12, 13])
def test_what_we_reach_into_has_both_bounds(major):
    requirements = declared(f"cu{major}")
    for name in REACHED_INTO:
        bounds = requirements[name.format(major=major)].specifier
        assert {bound.operator for bound in bounds} == {">=", "<"}, name


@pytest.mark.parametrize("major", [12, 13])
def test_cuda_core_gets_bindings_that_it_accepts(major):
    assert f"minimal-sysctk{major}" in declared(f"cu{major}")["cuda-core"].extras
