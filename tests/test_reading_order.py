"""The chapters can be read from first to last, and no modules import each other in a circle."""

import ast
import pkgutil
from graphlib import TopologicalSorter

import grimp
from test_chapters import CHAPTERS, code_cells, module_of

PLACES = {f"entrenar.{module_of(path)}": path for path in CHAPTERS}


def home(module, name):
    "The module that defines a name, which a package only passes on."
    if module in PLACES:
        return module
    value = pkgutil.resolve_name(f"{module}.{name}")
    return getattr(value, "__module__", None) or getattr(value, "__name__", module)


def imports(path):
    "What a chapter imports, in its source or its examples, inside functions too."
    for node in ast.walk(ast.parse("\n".join(code_cells(path)))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "entrenar":
            yield from (home(node.module, alias.name) for alias in node.names)


def first_chapter(module):
    "Where a module is written, or where a package begins."
    return min((path for name, path in PLACES.items() if f"{name}.".startswith(f"{module}.")), default=None)


def test_no_chapter_imports_from_a_later_one():
    pairs = [
        (path, source) for path in CHAPTERS for source in map(first_chapter, set(imports(path))) if source
    ]
    early = [
        f"{path.parent.name}/{path.stem} imports {source.stem}" for path, source in pairs if source > path
    ]
    assert pairs and not early, "\n".join(early)


def test_no_imports_run_in_a_circle():
    graph = grimp.build_graph("entrenar", cache_dir=None)
    assert graph.count_imports()
    TopologicalSorter(
        {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    ).prepare()
