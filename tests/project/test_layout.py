import ast
import collections
import pathlib
import re

import jax
import pytest

import jhooks
from jhooks._core import (
    Hook,
    Kind,
    RemovableHandle,
    Selector,
    Site,
    Target,
    dispatch,
    registry,
    run,
)

PACKAGE = pathlib.Path(jhooks.__file__).parent
LAYERS = [
    "_jax",
    "_core",
    "_sites",
    "_linen",
    "_nnx",
    "_state_dict",
    "_capture",
    "_api",
    "_tools",
    "_check",
]
LIBRARIES = {"_linen": "linen", "_nnx": "nnx"}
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
        assert name == "jhooks" or package != "jhooks" or rest[0] in allowed
        assert name != "jhooks" or path.parent.name == "_check"
        assert package != "flax" or path.parent.name in LIBRARIES
        assert package != "torch"
    if path.name != "compat.py":
        assert "jax._src" not in path.read_text()
        assert "_pytree__" not in path.read_text()


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_only_a_librarys_own_package_knows_it(path):
    for package, library in LIBRARIES.items():
        if path.parent.name != package:
            assert not re.search(
                rf"from flax import .*{library}|from flax.{library}", path.read_text()
            )
            # That one file names their classes, for type checkers alone.
            is_imported = any(name.startswith(f"jhooks.{package}") for name in imports(path))
            assert not is_imported or path.name == "module_types.py"


def test_files_share_a_name_only_if_they_have_one_role_in_sibling_packages():
    packages = collections.defaultdict(set)
    for path in FILES:
        packages[path.name].add(path.parent.name)
    shared = {name for name, found in packages.items() if len(found) > 1 and found != {*LIBRARIES}}
    assert shared == {"__init__.py", "compat.py"}


def test_every_public_name_is_exported_and_documented():
    public = {name for name in vars(jhooks) if not name.startswith("_")}
    assert public == set(jhooks.__all__)
    assert all(getattr(jhooks, name).__doc__ for name in public)
    assert (PACKAGE / "py.typed").exists()


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_private_attributes_are_our_own_or_listed(path):
    def attributes(path):
        nodes = ast.walk(ast.parse(path.read_text()))
        found = [n for n in nodes if isinstance(n, ast.Attribute) and re.match("_[^_]", n.attr)]
        return {node.attr for node in found if ast.unparse(node.value) not in ("self", "sys")}

    text = path.read_text()
    for name in attributes(path) - {"_replace"}:  # That of a named tuple is public.
        if path.name == "compat.py":
            assert re.search(rf'(".*|# .*`)\b{name}\b', text)
        else:
            assert re.search(rf"self\.{name}\b|def {name}\(", text)


def test_a_new_kind_of_site_needs_no_edit_of_the_core():
    kind = Kind("batch hook", "batch")

    @jax.jit
    def load(batch):
        registry.consult(is_call=True)
        for name in batch:
            for match in dispatch(Site(name, parent=Site("", "loader")), kind):
                batch[name] = run(match, batch[name])
        return batch

    batch = {"image": 1.0, "label": 1.0}
    target = Target("the loader", None, accepts=lambda subject: subject == "loader")
    assert load(batch) == batch
    with RemovableHandle(Hook(kind, lambda x: -x, target, Selector.parse("im*"))):
        assert load(batch) == {"image": -1, "label": 1}
        assert repr(jhooks.list_hooks()[0]).endswith("on the loader at 'im*': matched")
    assert load(batch) == batch
