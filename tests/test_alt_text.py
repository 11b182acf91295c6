import re

from test_notebooks import NOTEBOOKS


def test_every_picture_has_alt_text():
    pictures = [
        (path, "".join(cell["source"]))
        for path, cells in NOTEBOOKS.items()
        for cell in cells
        if any(
            kind.startswith("image/") for output in cell.get("outputs", []) for kind in output.get("data", {})
        )
    ]
    assert pictures
    assert [
        path for path, source in pictures if not re.search(r'^#\| fig-alt: "?\w', source, re.MULTILINE)
    ] == []
