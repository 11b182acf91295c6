import json
import re

from support import ROOT

PATHS = [*ROOT.glob("nbs/*.ipynb"), *ROOT.glob("nbs/[!.]*/*.ipynb")]
NOTEBOOKS = {path: json.loads(path.read_text("utf-8"))["cells"] for path in PATHS}


def test_a_title_cell_holds_nothing_that_the_site_would_drop():
    assert [
        path
        for path, cells in NOTEBOOKS.items()
        if not re.fullmatch(r"# .+\n\n> .+", "".join(cells[0]["source"]))
    ] == []


def test_links_between_notebooks_lead_somewhere():
    links = [
        path.parent / link
        for path, cells in NOTEBOOKS.items()
        for cell in cells
        if cell["cell_type"] == "markdown"
        for link in re.findall(r"\]\(([\w./]+\.ipynb)", "".join(cell["source"]))
    ]
    assert links and [link for link in links if not link.exists()] == []


def test_the_sidebar_lists_every_page_and_no_number_is_used_twice():
    patterns = re.findall(r"[\w/]+(?:\*|\.ipynb)", (ROOT / "_quarto.yml").read_text())
    assert {path for pattern in patterns for path in (ROOT / "nbs").glob(pattern)} >= set(PATHS)
    numbers = [(path.parent, path.name.partition("_")[0]) for path in PATHS]
    assert [number for number in numbers if numbers.count(number) > 1] == []


def test_the_files_that_contributing_names_exist():
    named = re.findall(
        r"`((?:nbs|tests|entrenar|tools)/[\w./]+)`", (ROOT / "CONTRIBUTING.md").read_text("utf-8")
    )
    assert named and [name for name in named if not (ROOT / name).exists()] == []
