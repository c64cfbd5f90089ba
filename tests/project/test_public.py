"""The public surface. A line may be added to public_surface.txt, or gain an option at its end."""

import ast
import doctest
import importlib
import inspect
import re
from pathlib import Path

import matplotlib
import numpy as np
import pytest
import typer.main

import gpupca
from gpupca import cli

pytest.importorskip("dask")

MODULES = ["gpupca", "gpupca.dask", "gpupca.diagnostics", "gpupca.plot", "gpupca.torch"]


def signature(function):
    full = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in full.parameters.values() if p.name != "self"]
    return str(inspect.Signature(bare))


def members(name, owner):
    ours = [base for base in owner.__mro__ if base.__module__.startswith("gpupca")]
    for attribute in sorted({name for base in ours for name in vars(base)}):
        member = getattr(owner, attribute)
        if attribute in ("__add__", "__iter__") or not attribute.startswith(("_", "set_")):
            yield f"{name}.{attribute}{signature(member) if callable(member) else ''}"


def surface():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            thing, path = getattr(module, name), f"{module.__name__}.{name}"
            if callable(thing):
                yield path + signature(thing)
            if inspect.isclass(thing):
                yield from members(path, thing)
    yield from members("gpupca.open(...)", gpupca.Dataset)
    for name, command in typer.main.get_command(cli.app).commands.items():
        for option in command.params:
            default = "" if option.required else f" = {option.default}"
            yield f"gpupca {name} {'/'.join([*option.opts, *option.secondary_opts])}{default}"


def documented():
    """The lines of the surface whose name or flag the manual shows, as code."""
    root = Path(__file__).parents[2]
    pages = [root / "README.md", *(root / "docs").rglob("*.md")]
    text = "\n".join(page.read_text("utf-8") for page in pages)
    shown = set(re.findall(r"[\w-]+", " ".join(re.findall(r"```.*?```|`.*?`", text, re.DOTALL))))
    for line in surface():
        if line.startswith("gpupca "):
            names = line.split()[2].split("/")
            is_shown = not names[0].startswith("-") or shown.intersection(names)
        else:
            name = line.replace("(...)", "").partition("(")[0].rpartition(".")[2]
            is_shown = name.startswith("__") or name in shown
        if is_shown:
            yield line


def test_names_signatures_and_flags():
    pinned = (Path(__file__).parent / "public_surface.txt").read_text().splitlines()
    assert list(documented()) == pinned


PUBLIC = [
    thing
    for module in map(importlib.import_module, MODULES)
    for name in module.__all__
    if callable(thing := getattr(module, name))
]


@pytest.mark.parametrize("thing", PUBLIC, ids=lambda thing: thing.__name__)
def test_docstring_is_whole_and_its_example_runs(thing, tmp_path, monkeypatch):
    text = inspect.getdoc(thing)
    sections = ["Parameters", *(["Attributes"] if inspect.isclass(thing) else []), "Examples"]
    assert re.findall(r"(\w+)\n-+\n", text) == sections
    matplotlib.use("agg")
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(text, {"gpupca": gpupca, "np": np}, "", None, 0)
    failed, tried = doctest.DocTestRunner().run(example)
    assert (failed, tried > 0) == (0, True)


def names_and_strings(source):
    """Whatever could name a module: in an import, or as text for `require` or `sys.modules`."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value


def test_only_the_backends_know_about_cuda():
    package, cuda = Path(gpupca.__file__).parent, r"(cupyx?|gpupca\.backends\.cuda)(\.[\w.]+)?"
    knowing = {
        path.relative_to(package).as_posix()
        for path in package.rglob("*.py")
        if any(re.fullmatch(cuda, name) for name in names_and_strings(path.read_text("utf-8")))
    }
    outside = {
        name for name in knowing if not name.startswith(("backends/", "compression/kernels"))
    }
    assert outside == {"inputs/cupy_matrix.py"}  # which wraps the arrays of a caller who has CuPy
