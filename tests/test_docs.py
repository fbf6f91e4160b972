"""The Python in the README and the docs runs. A page's blocks share their variables."""

import re

import pytest

from .support import ROOT

BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def examples():
    """Each block, with those before it on its page that can run wherever it can."""
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        earlier = []
        for number, block in enumerate(BLOCK.findall(page.read_text()), start=1):
            marks = [pytest.mark.gpu] if "cupy" in block else []
            marks += [pytest.mark.cudnn] if "import cudnn" in block else []
            yield pytest.param([*earlier, block], id=f"{page.name}-{number}", marks=marks)
            earlier += [] if marks else [block]


@pytest.mark.parametrize("blocks", list(examples()))
def test_an_example(blocks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    variables = {}
    for block in blocks:
        if "import torch" in block:
            pytest.importorskip("torch")
        exec(block, variables)
    assert len(variables) > 1
