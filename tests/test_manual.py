"""The notebooks and the manual's Python, on a tiny model."""

import json
import re
from pathlib import Path

import nbclient
import nbformat
import pytest

import jgemma
from tests.vision.test_images import IMAGES, build

ROOT = Path(__file__).parents[1]
PAGES = [
    x for x in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in x.read_text()
]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    build(folder := tmp_path_factory.mktemp("base"), "gemma3")
    return folder


def test_the_notebooks_run_and_draw_the_loss(base, tmp_path):
    """They share a kernel, and so what it compiles."""
    cells = []
    for path in sorted(ROOT.glob("notebooks/*.ipynb")):
        nbformat.validate(notebook := nbformat.read(path, 4))
        cells += notebook.cells
    for number, cell in enumerate(cells):
        cell.id = str(number)
        if "parameters" in cell.metadata.get("tags", ()):
            cell.source = f"MODEL, STEPS, LENGTH = {str(base)!r}, 2, 4"
    whole = nbformat.v4.new_notebook(cells=cells)
    nbclient.execute(whole, cwd=tmp_path, timeout=300)
    shown = [output.get("data", {}) for cell in whole.cells for output in cell.get("outputs", ())]
    assert sum("image/svg+xml" in each for each in shown) == 4
    models = [each for each in shown if each.get("text/plain", "").startswith("Model(gemma3")]
    assert len(models) == 5 and all(len(each) == 1 for each in models)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manuals_python(page, base, tmp_path, monkeypatch):
    load, finetune = jgemma.load, jgemma.finetune
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        jgemma,
        "load",
        lambda x, **options: load(x if Path(x).exists() else base, **options),
        raising=False,
    )
    short = {"max_new_tokens": 2, "samples": 2}
    monkeypatch.setattr(
        jgemma,
        "finetune",
        lambda *x, **o: finetune(*x, **o | (short if "rewards" in o else {})),
        raising=False,
    )
    rows = {
        "chats.jsonl": {"prompt": "Hi", "completion": "Hello"},
        "sums.jsonl": {"prompt": "1+1", "answer": "2"},
    }
    rows["held_out.jsonl"] = rows["examples/demo.jsonl"] = rows["chats.jsonl"]
    Path("examples").mkdir()
    for name, row in rows.items():
        Path(name).write_text(json.dumps(row))
    IMAGES[0].save("cat.jpg")
    names = {"jgemma": jgemma, "model": load(base)}
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    for block in blocks:
        code = compile(block, str(page), "exec")
        if "OpenAI(" not in block:  # The server's own tests make that call, on a free port.
            exec(code, names)
    assert blocks
