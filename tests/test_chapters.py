"""Run each chapter's examples against the module that it exports, so that coverage and mutation testing count them."""

import ast
import importlib
import json
import re

import matplotlib.pyplot as plt
import pytest

from support import ROOT

CHAPTERS = sorted(ROOT.glob("nbs/[0-9]*/*.ipynb"))


def code_cells(path):
    cells = json.loads(path.read_text("utf-8"))["cells"]
    return ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]


def module_of(path):
    found = re.search(r"^#\| default_exp (\S+)", "\n".join(code_cells(path)), re.MULTILINE)
    return found[1] if found else path.stem


def display(*values):
    for value in values:
        repr(value)
        if not isinstance(value, type) and hasattr(value, "_repr_html_"):
            value._repr_html_()


def run_example(source, name, namespace):
    tree = ast.parse(source)
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    exec(compile(tree, name, "exec"), namespace)
    if last:
        display(eval(compile(ast.Expression(last.value), name, "eval"), namespace))


@pytest.mark.parametrize("path", CHAPTERS, ids=module_of)
def test_examples(path, monkeypatch):
    if "cuda" in path.parent.name:
        pytest.importorskip("cupy")
    monkeypatch.chdir(path.parent)
    namespace = {"__name__": "__main__", "display": display}
    for number, source in enumerate(code_cells(path), 1):
        name = f"{path.name}, code cell {number}"
        if re.search(r"^#\| exports?$", source, re.MULTILINE):
            # Only this cell's names, so that an example which comes too early fails here as it would in Jupyter.
            exported = vars(importlib.import_module(f"entrenar.{module_of(path)}"))
            namespace |= {n: exported[n] for n in compile(source, name, "exec").co_names if n in exported}
        elif not re.search(r"^#\| eval: false", source, re.MULTILINE):
            run_example(source, name, namespace)
    plt.close("all")
