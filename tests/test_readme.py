"""The README and the first page say what the results file and pyproject.toml say."""

import contextlib
import re
import shutil

import nbformat
import pytest

from support import ROOT


def fresh(cell, namespace):
    "What a cell of the first page shows if it is run now."
    if cell.cell_type == "markdown":
        return cell.source
    shown = []
    exec(cell.source, namespace | {"Markdown": shown.append} if "Markdown" in namespace else namespace)
    return "".join(shown)


def first_page(root):
    namespace = {}
    with contextlib.chdir(root / "nbs"):
        return [(cell, fresh(cell, namespace)) for cell in nbformat.read("index.ipynb", 4).cells]


def words(markdown):
    "Quarto rewrites the punctuation, and links start from another folder."
    return re.findall(r"\w+", markdown.replace("](nbs/", "]("))


def test_the_readme_and_the_first_page_are_not_stale():
    _, *cells = first_page(ROOT)
    readme = (ROOT / "README.md").read_text("utf-8").partition("-->")[2]
    assert words(readme) == words(" ".join(text for _, text in cells)), "Run `make readme`."
    stored = [
        (output.data["text/markdown"], text) for cell, text in cells for output in cell.get("outputs", [])
    ]
    assert stored and all(old == new for old, new in stored), "Run `make readme`."


@pytest.mark.parametrize("address", ["", "https://example.org/some/fork.git"])
def test_the_address_to_clone_is_the_one_in_pyproject(tmp_path, address):
    for name in "nbs/index.ipynb", "benchmarks/results/speed.json":
        (tmp_path / name).parent.mkdir(parents=True)
        shutil.copy(ROOT / name, tmp_path / name)
    urls = f'urls.Repository = "{address}"' if address else ""
    (tmp_path / "pyproject.toml").write_text(f'[project]\nrequires-python = ">=3.11"\n{urls}')
    page = "\n".join(text for _, text in first_page(tmp_path))
    assert re.findall(r"git clone (\S*)", page) == ([address] if address else [])
    assert "pip install ." in page
