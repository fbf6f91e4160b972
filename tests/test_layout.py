"""The source keeps the shape that docs/contributing.md describes."""

import ast
import tomllib
from collections import Counter
from graphlib import TopologicalSorter
from importlib.util import resolve_name

import pytest

from nbnorm.kernels.cpu.codegen import variants as cpu
from nbnorm.kernels.dtypes import FLOAT32
from nbnorm.kernels.gpu.codegen import variants as gpu

from .support import ROOT

PATHS = {
    ".".join(prefix + path.relative_to(ROOT).with_suffix("").parts): path
    for folder, prefix in (("nbnorm", ()), ("kernels", ("nbnorm",)))
    for path in (ROOT / folder).rglob("*.py")
}


def imports():
    """Pairs of modules, lazy imports included."""
    for module, path in PATHS.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                base = resolve_name(
                    "." * node.level + (node.module or ""), module.rpartition(".")[0]
                )
                for alias in node.names:
                    name = f"{base}.{alias.name}"
                    options = name, f"{name}.__init__", base, f"{base}.__init__"
                    yield module, next(option for option in options if option in PATHS)


def test_no_two_modules_or_folders_import_each_other():
    graph = TopologicalSorter()
    for importer, imported in imports():
        ours, theirs = importer.split("."), imported.split(".")
        parted = 1 + next(i for i, name in enumerate(ours) if name != theirs[i])
        graph.add(".".join(ours[:parted]), ".".join(theirs[:parted]))
    assert {"nbnorm.kernels.gpu", "nbnorm.torch.fusion"} <= set(graph.static_order())


def test_every_package_is_installed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert set(listed) == {module.rpartition(".")[0] for module in PATHS}


@pytest.mark.parametrize("variants", [cpu, gpu], ids=["cpu", "gpu"])
def test_every_kernel_has_a_docstring(variants):
    assert all(variant.kernel.source.__doc__ for variant in variants.all_variants([FLOAT32]))


def test_no_folder_of_source_has_more_than_16_files():
    sizes = Counter(path.parent for path in [*PATHS.values(), *ROOT.glob("bench/**/*.py")])
    assert max(sizes.values()) <= 16


def test_no_test_file_is_imported():
    for path in ROOT.glob("tests/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                names = [*(node.module or "").split("."), *(alias.name for alias in node.names)]
                assert not any(name.startswith("test_") for name in names), path
