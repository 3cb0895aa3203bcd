import ast
import enum
import pathlib
import re

import jax
import pytest

import jhooks

PACKAGE = pathlib.Path(jhooks.__file__).parent
LAYERS = ["_jax", "_core", "_adapters", "_linen", "_nnx", "_state", "_capture", "_api", "_tools"]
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
        assert package != "flax" or path.parent.name == "_adapters"
        assert package != "torch"
    if path.name != "compat.py":
        assert "jax._src" not in path.read_text()
        assert "_pytree__" not in path.read_text()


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


def test_a_new_kind_of_site_needs_only_its_name():
    from jhooks._core import Hook, RemovableHandle, Selector, Site, Target, dispatch, registry, run

    kind = enum.Enum("Kind", {"BATCH": 0}).BATCH
    kind.title, kind.parameters = "batch hook", ("batch",)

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
