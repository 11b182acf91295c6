"""What users can rely on, as lines of text. Run this file to add what is new to the lists in tests/stored/.

It never changes or removes a line. To promise a new method or attribute, write its bare name in python.txt first.
A new line there may be cut down to the parameters that users need, or to `(...)` where no parameter is promised.
To promise a new parameter, write the whole call again on a line of its own.
"""

import ast
import inspect
import pkgutil
import typing
from inspect import Parameter

import typer

import entrenar as en
from entrenar.cli.commands import app
from entrenar.manifest.fields import section_in
from entrenar.manifest.schema import VARIANTS, Manifest
from support import ROOT

STORED = ROOT / "tests/stored"


def pinned(name):
    return (STORED / f"{name}.txt").read_text("utf-8").splitlines()


def exports(package=en):
    for name in package.__all__:
        if inspect.ismodule(value := getattr(package, name)):
            yield from exports(value)
        else:
            yield f"{package.__name__}.{name}"


def _attributes(kind):
    """What the instances of a class have, and the class has not: its fields, and whatever it sets on `self`."""
    sources = [inspect.getsource(base) for base in kind.__mro__ if base.__module__.startswith("entrenar")]
    nodes = [node for node in ast.walk(ast.parse("\n".join(sources))) if isinstance(node, ast.Attribute)]
    assigned = {n.attr for n in nodes if isinstance(n.ctx, ast.Store) and ast.unparse(n.value) == "self"}
    return assigned | set(getattr(kind, "__dataclass_fields__", ()))


def find(name):
    """What a dotted name stands for, or None if it is an attribute of instances."""
    owner, _, last = name.rpartition(".")
    owner = pkgutil.resolve_name(owner)
    if inspect.isclass(owner) and not hasattr(owner, last) and last in _attributes(owner):
        return None
    return getattr(owner, last)


def _literal(default):
    try:
        return default if default is Parameter.empty else ast.literal_eval(repr(default))
    except (ValueError, SyntaxError):
        return ...


def signature_of(value):
    """Names, kinds and defaults, without annotations. None for what is not called."""
    if not callable(value) or (inspect.isclass(value) and issubclass(value, Exception)):
        return None
    parameters = inspect.signature(value).parameters.values()
    return inspect.Signature(
        [
            p.replace(annotation=p.empty, default=_literal(p.default))
            for p in parameters
            if p.name != "self" and p.name[0] != "_"
        ]
    )


def breaks(line):
    """How calls written against a line of python.txt would now fail or change, if they would."""
    name, bracket, rest = line.partition("(")
    try:
        now = signature_of(find(name))
    except (AttributeError, ImportError):
        return "is gone"
    if not bracket or rest == "...)":
        return None
    return difference(inspect.signature(eval(f"lambda {rest[:-1]}: 0")), now)


def difference(old, new):
    if new is None:
        return "cannot be called"
    for place, was in enumerate(old.parameters.values()):
        if (now := new.parameters.get(was.name)) is None or now.default != was.default:
            return f"lost or changed {was}"
        moved = was.kind == was.POSITIONAL_OR_KEYWORD and list(new.parameters).index(was.name) != place
        if moved or (now.kind != was.kind and was.kind != was.KEYWORD_ONLY):
            return f"moved {was.name}"
    added = [p for p in new.parameters.values() if p.name not in old.parameters]
    needed = [p for p in added if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return f"now needs {needed[0]}" if needed else None


def commands():
    for name, command in typer.main.get_command(app).commands.items():
        needed = [
            p.opts[0] if p.param_type_name == "option" else p.metavar for p in command.params if p.required
        ]
        yield f"{name} needs: {', '.join(needed) or 'nothing'}"
        for p in (p for p in command.params if p.param_type_name == "option"):
            kinds = ["a switch"] if p.is_flag else ["a value", "values"] if p.multiple else ["a value"]
            default = "" if p.is_flag or p.required or p.default is None else f", by default {p.default}"
            yield from (f"{name} {flag}: {kind}{default}" for flag in p.opts for kind in kinds)


def _choices(annotation):
    if typing.get_origin(annotation) is typing.Literal:
        return list(typing.get_args(annotation))
    return [choice for inner in typing.get_args(annotation) for choice in _choices(inner)]


def _keys(section, prefix=""):
    for name, field in section.model_fields.items():
        if inner := section_in(field.annotation):
            yield from _keys(inner, f"{prefix}{name}.")
        else:
            default = "" if field.is_required() or field.default is None else f", by default {field.default}"
            yield f"{prefix}{name}{' is required' * field.is_required()}{default}"
            yield from (f"{prefix}{name} may be {choice}" for choice in _choices(field.annotation))


def manifest():
    yield from _keys(Manifest)
    for family, variants in VARIANTS.items():
        for variant, defaults in variants.items():
            yield from (f"{family} {variant}: {key}, by default {value}" for key, value in defaults.items())


def python():
    lines = pinned("python")
    for line in [*lines, *set(exports()) - {line.partition("(")[0] for line in lines}]:
        yield line if "(" in line else f"{line}{signature_of(find(line)) or ''}".replace("Ellipsis", "...")


if __name__ == "__main__":
    lists = {"python": sorted(python())} | {
        facts.__name__: dict.fromkeys([*pinned(facts.__name__), *facts()]) for facts in (commands, manifest)
    }
    for name, lines in lists.items():
        (STORED / f"{name}.txt").write_text("\n".join(lines) + "\n", "utf-8")
