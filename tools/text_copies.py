"""Edit notebooks as text. `out` writes a copy of each to .text/, and `back` applies the edited copies."""

import os
import sys
from pathlib import Path

import jupytext
import nbformat
from jupytext.combine import combine_inputs_with_outputs

NOTEBOOKS, COPIES = Path("nbs"), Path(".text")
KERNEL = {"kernelspec": {"display_name": "python3", "language": "python", "name": "python3"}}


def write_copies() -> None:
    for path in NOTEBOOKS.rglob("[!.]*.ipynb"):
        copy = COPIES / path.relative_to(NOTEBOOKS).with_suffix(".py")
        if ".ipynb_checkpoints" in path.parts or (copy.exists() and is_newer(copy, path)):
            continue
        notebook = nbformat.read(path, 4)
        notebook.metadata = {"jupytext": {"notebook_metadata_filter": "-all", "cell_markers": '"""'}}
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(jupytext.writes(notebook, "py:percent"))
        os.utime(copy, ns=(path.stat().st_mtime_ns,) * 2)


def apply_copies() -> None:
    for copy in COPIES.rglob("*.py"):
        path = NOTEBOOKS / copy.relative_to(COPIES).with_suffix(".ipynb")
        if path.exists() and not is_newer(copy, path):
            continue
        notebook = jupytext.read(copy, fmt="py:percent")
        if path.exists():  # keep cell ids and outputs
            notebook = combine_inputs_with_outputs(notebook, nbformat.read(path, 4), "py:percent")
        notebook.metadata = nbformat.from_dict(KERNEL)
        for cell in notebook.cells:
            cell.metadata = {}
        path.parent.mkdir(parents=True, exist_ok=True)
        nbformat.write(notebook, path)
        print(path)


def is_newer(one: Path, other: Path) -> bool:
    return one.stat().st_mtime_ns > other.stat().st_mtime_ns


if __name__ == "__main__":
    {"out": write_copies, "back": apply_copies}[sys.argv[1]]()
