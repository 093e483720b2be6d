"""The imports within edgectl._internal run one way. Those inside functions count too."""

import ast
import graphlib
import importlib.util
from collections import defaultdict
from pathlib import Path

import pytest

SOURCE = Path(__file__).parent.parent / "edgectl"
INTERNAL = "edgectl._internal"
CLI = f"{INTERNAL}.cli"


def is_within(module, package):
    return module == package or module.startswith(f"{package}.")


def imported_by(path, package, modules):
    """The `modules` that a file imports. `package` is the one that holds the file."""
    found = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            found.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                submodule = f"{base}.{alias.name}"
                found.add(submodule if submodule in modules else base)
    return found.intersection(modules)


def read_imports(source):
    """By module of the package in this folder, the others of its modules that it imports."""
    paths = {}
    for path in [*source.glob("*.py"), *source.glob("_internal/**/*.py")]:
        words = path.relative_to(source.parent).with_suffix("").parts
        paths[".".join(words).removesuffix(".__init__")] = path
    imports = {}
    for module, path in paths.items():
        package = ".".join(path.parent.relative_to(source.parent).parts)
        imports[module] = imported_by(path, package, paths) - {module}
    return imports


def between_children(imports, package):
    """The imports between the modules and sub-packages that are directly in `package`."""

    def child_with(module):
        return module.removeprefix(f"{package}.").partition(".")[0]

    graph = defaultdict(set)
    for module, targets in imports.items():
        for target in targets:
            are_inside = module.startswith(f"{package}.") and target.startswith(f"{package}.")
            if are_inside and child_with(module) != child_with(target):
                graph[child_with(module)].add(child_with(target))
    return graph


def cycle_in(graph):
    """One cycle as text, in which an arrow means "imports"; or None."""
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return " -> ".join(reversed(error.args[1]))
    return None


@pytest.fixture(scope="module")
def imports():
    return read_imports(SOURCE)


def test_no_modules_import_each_other(imports):
    assert cycle_in(imports) is None


@pytest.mark.parametrize("package", [INTERNAL, f"{INTERNAL}.agent"])
def test_no_packages_import_each_other(imports, package):
    graph = between_children(imports, package)
    assert graph
    assert cycle_in(graph) is None


def test_only_the_entry_point_imports_the_cli(imports):
    importers = {
        module
        for module, targets in imports.items()
        if not is_within(module, CLI) and any(is_within(target, CLI) for target in targets)
    }
    assert importers == {"edgectl.__main__"}


def test_a_lazy_or_relative_import_counts(tmp_path):
    files = {
        "a/one.py": "def late():\n    from edgectl._internal.b import two",
        "a/four.py": "",
        "b/two.py": "",
        "b/three.py": "from ..a.four import name",
    }
    for name, text in files.items():
        path = tmp_path / "edgectl/_internal" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    imports = read_imports(tmp_path / "edgectl")
    assert cycle_in(imports) is None
    assert cycle_in(between_children(imports, INTERNAL)) in ("a -> b -> a", "b -> a -> b")
