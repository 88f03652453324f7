import ast
from pathlib import Path

ROOT = Path(__file__).parents[2]
PACKAGES = ("ps_core", "ps_client", "ps_server", "ps_tools", "trainer_hooks", "serving_hooks")
OF_TORCH = {"_pool", "_modules", "_buffers"}
"""Attributes of torch's and TorchRec's modules that happen to share a name with one of ours."""


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_names(package):
    """Those that the package defines, and those that it takes from some other object or module."""
    defined, used = set(), {}
    for path in (ROOT / package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            match node:
                case ast.Attribute(value=ast.Name(id="self"), attr=name):
                    defined.add(name)
                case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                    defined.add(name)
                case ast.Name(id=name, ctx=ast.Store()):
                    defined.add(name)
                case ast.Attribute(attr=name) | ast.alias(name=name):
                    used[name] = f"{path.relative_to(ROOT)}:{node.lineno}"
    return set(filter(is_private, defined)), used


def test_no_package_uses_the_private_names_of_another():
    names = {package: private_names(package) for package in PACKAGES}
    ours = set().union(*(defined for defined, _ in names.values()))
    assert [
        f"{where} uses {name}"
        for defined, used in names.values()
        for name, where in used.items()
        if name in ours - defined - OF_TORCH
    ] == []
