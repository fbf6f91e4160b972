"""The code in the README and the docs runs, or is held to the code that it describes."""

import doctest
import importlib.util
import inspect
import os
import pkgutil
import re
import shlex
import tomllib

import pytest

from nbnorm import cli

from .support import ROOT, python
from .support.models import import_torchvision

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
FOLDERS = "nbnorm", "kernels", "tests", "bench"
ON_A_GPU = "^import cupy|^from numba import cuda"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def examples():
    """Each block, with those before it on its page that it may need. The README's stand alone."""
    for page in PAGES:
        earlier = []
        for number, block in enumerate(blocks(page, "python"), start=1):
            marks = [pytest.mark.gpu] if re.search(ON_A_GPU, block, re.MULTILINE) else []
            marks += [pytest.mark.cudnn] if "import cudnn" in block else []
            yield pytest.param([*earlier, block], id=f"{page.name}-{number}", marks=marks)
            on_gpu = re.sub("^.*# on a GPU: ", "", block, flags=re.MULTILINE)
            if on_gpu != block:
                yield pytest.param([on_gpu], id=f"{page.name}-{number}-gpu", marks=pytest.mark.gpu)
            earlier += [] if marks or page.name == "README.md" else [block]


@pytest.mark.parametrize("sources", list(examples()))
def test_an_example(sources, tmp_path, monkeypatch):
    """An example checks itself: by an assertion, or by a call to the fuzzer."""
    monkeypatch.chdir(tmp_path)
    assert re.search(r"\bassert\b|\bfuzz(_module)?\(", sources[-1])
    variables = {}
    for source in sources:
        if re.search(r"^(import|from) (nbnorm\.)?torch", source, re.MULTILINE):
            pytest.importorskip("torch")
        for library in re.findall("^(?:import|from) (timm|accelerate|lightning)", source, re.M):
            import_torchvision()
            pytest.importorskip(library)
        exec(source, variables)


@pytest.mark.compiler
def test_the_readmes_kernel_in_numbas_simulator():
    (source,) = [block for block in blocks(PAGES[0], "python") if "from numba import cuda" in block]
    done = python("-c", source, NUMBA_ENABLE_CUDASIM=1)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("package", "on_a_gpu"),
    [
        *((f"nbnorm{name}", False) for name in ("", ".darknet", ".testing", ".torch")),
        pytest.param("nbnorm", True, marks=pytest.mark.gpu),
        pytest.param("nbnorm.cudnn", True, marks=[pytest.mark.gpu, pytest.mark.cudnn]),
    ],
)
def test_every_public_function_has_an_example_that_runs(package, on_a_gpu):
    if package in ("nbnorm.testing", "nbnorm.torch"):
        pytest.importorskip("torch")
    module = importlib.import_module(package)
    for name in module.__all__:
        member = getattr(module, name)
        if inspect.isroutine(member) or name in ("BatchNorm", "BatchNormLayer", "RNN"):
            example, *_ = doctest.DocTestFinder().find(inspect.unwrap(member))
            if "import cupy" in example.docstring and not on_a_gpu:
                continue
            failed, tried = doctest.DocTestRunner().run(example)
            assert tried > failed == 0, name


@pytest.mark.parametrize(
    "block", blocks(ROOT / "docs/kernels.md", "py"), ids=lambda b: b.split()[1]
)
def test_an_excerpt_is_the_real_source(block):
    """Its first line names the file. The others come from there in order, with `...` for gaps."""
    title, *lines = block.splitlines()
    source = (line.strip() for line in (ROOT / title.split()[1]).read_text().splitlines())
    assert all(line.strip() in source for line in lines if line.strip() != "...")


SIGNATURES = [
    match.groups()
    for page in PAGES
    for block in blocks(page, "text")
    if (match := re.fullmatch(r"[\w, ]+ = (nbnorm[\w.]+)(\(.*\))\n", block, re.DOTALL))
]


@pytest.mark.parametrize(("name", "parameters"), SIGNATURES, ids=[name for name, _ in SIGNATURES])
def test_a_signature(name, parameters):
    def outline(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    if name.startswith("nbnorm.torch"):
        pytest.importorskip("torch")
    documented = {}
    exec(f"def function{parameters}: ...", documented)
    assert outline(documented["function"]) == outline(pkgutil.resolve_name(name))


COMMANDS = {
    command.strip()
    for page in PAGES
    for block in blocks(page, "sh")
    for command in re.split(r"&&|\n", block.strip())
}


@pytest.mark.parametrize("command", sorted(COMMANDS))
def test_a_command_names_what_exists(command):
    """These install, need a GPU or run this very suite, so they are parsed rather than run."""
    program, *arguments = shlex.split(re.sub(r"^(\w+=\S+ )*(\S+/|python3? -m )?", "", command))
    if program == "nbnorm":
        assert "run" in cli._parser().parse_args(arguments)
    elif command.startswith(".ci/"):
        assert os.access(ROOT / command, os.X_OK)
    elif program == "pip":
        project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
        assert set(arguments[-1].strip(".[]").split(",")) <= project["optional-dependencies"].keys()
    else:
        assert importlib.util.find_spec(program)
        assert all((ROOT / path).exists() for path in arguments if path.endswith(".py"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall("^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


def test_the_guide_names_files_that_exist():
    files = [path.as_posix() for top in FOLDERS for path in (ROOT / top).rglob("*.py")]
    named = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs/contributing.md").read_text())
    files.append((ROOT / "_nbnorm_cuda.py").as_posix())
    assert named
    assert [name for name in named if not any(file.endswith(f"/{name}") for file in files)] == []
