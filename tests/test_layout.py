import ast
import pathlib

import pytest

import jhooks

PACKAGE = pathlib.Path(jhooks.__file__).parent
LAYERS = ["_jax", "_core", "_flax", "_api", "_tools"]
FILES = sorted(PACKAGE.glob("_*/*.py"))


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_imports_go_down_and_private_names_stay_in_compat(path):
    allowed = LAYERS[: LAYERS.index(path.parent.name) + 1]
    for name in imports(path):
        package, *rest = name.split(".")
        assert package != "jhooks" or rest[0] in allowed
        assert package != "flax" or path.parent.name == "_flax"
        assert package != "torch"
    if path.name != "compat.py":
        assert "jax._src" not in path.read_text()
        assert "_pytree__" not in path.read_text()


def test_every_public_name_is_exported_and_documented():
    public = {name for name in vars(jhooks) if not name.startswith("_")}
    assert public == set(jhooks.__all__)
    assert all(getattr(jhooks, name).__doc__ for name in public)
    assert (PACKAGE / "py.typed").exists()
