"""The rules of the layout, which docs/internals.md describes."""

import ast
import collections
import os
import pathlib
import re
import shutil
import subprocess
import sys

import pytest

import jhooks
from tests.nets import REMOVABLE_TOOLS

PACKAGE = pathlib.Path(jhooks.__file__).parent
TESTS = pathlib.Path(__file__).parents[1]
SOURCES = {path.relative_to(PACKAGE): path.read_text() for path in PACKAGE.glob("_*/**/*.py")}
TREES = {path: ast.parse(text) for path, text in SOURCES.items()}

KERNEL = {"_jax", "_core"}
# A library is the only importer of its part of Flax, so it has its share of these features.
WITH_LIBRARIES = {"_hooks.construction", "_hooks.parameters"}

# What each package may import, besides itself.
ALLOWED = {
    "_jax": set(),
    "_core": {"_jax"},
    "_linen": {*KERNEL, *WITH_LIBRARIES},
    "_nnx": {*KERNEL, *WITH_LIBRARIES, "_hooks.wrappers"},
    "_hooks.construction": KERNEL,
    "_hooks.indices": KERNEL,
    "_hooks.lint": KERNEL,
    "_hooks.optimizer": KERNEL,
    "_hooks.parameters": KERNEL,
    "_hooks.reuse": KERNEL,
    "_hooks.saved": KERNEL,
    "_hooks.state": KERNEL,
    "_hooks.state_dict": KERNEL,
    "_hooks.wrappers": KERNEL,
    "_tools.reducers": {"_jax"},
    "_tools.capture": {*KERNEL, "_hooks.reuse"},
    "_tools.summary": {*KERNEL, "_tools.capture"},
    "_tools.profile": {*KERNEL, "_tools.capture", "_tools.summary"},
    "_tools.steps": {*KERNEL, "_hooks.parameters"},
    "_tools.nonfinite": {*KERNEL, "_tools.capture", "_tools.steps"},
    "_tools.sweep": {*KERNEL, "_tools.capture", "_hooks.indices", "_hooks.state"},
    "_tools.eager": {*KERNEL, "_hooks.indices", "_hooks.parameters", "_hooks.state"},
    "_tools.watch": {*KERNEL, "_tools.capture", "_tools.reducers", "_tools.steps"},
    "_api": {"_core", "_hooks.optimizer", "_tools.capture"},
    "_check": {"_jax", "public"},
}


def package_of(names):
    """The row of `ALLOWED` for a module, given by the names after "jhooks"."""
    if not names:
        return "public"
    return ".".join(names[:2] if names[0] in ("_hooks", "_tools") else names[:1])


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_the_imports_between_packages_are_those_of_the_table():
    found = collections.defaultdict(set)
    for path, tree in TREES.items():
        modules = [name.split(".") for name in imports(tree)]
        imported = {package_of(names[1:]) for names in modules if names[0] == "jhooks"}
        if path.name == "check.py":  # It tries its feature as a user would.
            imported -= {"public", "_check"}
        if path.name == "module_types.py":  # It names their classes, for type checkers alone.
            imported -= {"_linen", "_nnx"}
        for package in imported - {package_of(path.parts)}:
            found[package_of(path.parts)].add(package)
    assert found == {package: ALLOWED[package] for package in found}


def test_only_a_librarys_own_package_imports_it():
    for path, tree in TREES.items():
        for name in imports(tree):
            assert not name.startswith("torch"), path
            assert not name.startswith("flax") or path.parts[0] in ("_linen", "_nnx"), path
            assert not name.startswith("flax.nnx") or path.parts[0] == "_nnx", path
            assert not name.startswith("flax.linen") or path.parts[0] == "_linen", path


def identifiers(tree):
    for node in ast.walk(tree):
        for field in ("id", "attr", "name", "arg"):
            if isinstance(getattr(node, field, None), str):
                yield getattr(node, field)


def test_no_identifier_in_the_kernel_names_a_tool():
    tools = "eager|pause|watch|anomal|nonfinite|capture|fold|sweep|summar|profil"
    kernel = {path: tree for path, tree in TREES.items() if path.parts[0] in KERNEL}
    names = [(path, name) for path, tree in kernel.items() for name in identifiers(tree)]
    assert [(path, name) for path, name in names if re.search(tools, name.lower())] == []


def test_no_two_classes_share_a_name():
    nodes = [node for tree in TREES.values() for node in ast.walk(tree)]
    names = [node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef)]
    assert [name for name, count in collections.Counter(names).items() if count > 1] == []


def test_no_folder_has_more_than_twenty_files():
    files = [path for root in (PACKAGE, TESTS) for path in root.rglob("*") if path.is_file()]
    counts = collections.Counter(path.parent for path in files if path.suffix != ".pyc")
    assert [folder for folder, count in counts.items() if count > 20] == []


def test_each_feature_says_what_it_solves_and_defines_its_words():
    features = [package.split(".") for package in ALLOWED if "." in package]
    for folders in features:
        tree = TREES.get(pathlib.Path(*folders, "__init__.py"))
        assert tree is None or re.search(r"^Words:\n +\w", ast.get_docstring(tree), re.M), folders


def test_private_names_of_jax_and_flax_stay_in_compat():
    for path, text in SOURCES.items():
        nodes = [node for node in ast.walk(TREES[path]) if isinstance(node, ast.Attribute)]
        of_others = [node for node in nodes if ast.unparse(node.value) not in ("self", "sys")]
        private = {node.attr for node in of_others if re.match("_[^_]", node.attr)}
        private -= {"_replace"}  # That of a named tuple is public.
        if path.name == "compat.py":
            listed = {name for name in private if re.search(rf'(".*|# .*`)\b{name}\b', text)}
            assert private == listed, path
        else:
            own = {name for name in private if re.search(rf"self\.{name}\b|def {name}\(", text)}
            assert private == own, path
            assert "jax._src" not in text and "_pytree__" not in text, path


def test_one_file_knows_the_parameters_of_jaxs_control_flow():
    keys = r'"(\w*jaxpr|branches|\w+_nconsts|num_consts|num_carry|in_shardings|newly_manual_axes)"'
    readers = [path.name for path, text in SOURCES.items() if re.search(rf"\[{keys}\]", text)]
    assert readers == ["operations.py"]


def test_every_public_name_is_exported_and_documented():
    public = {name for name in vars(jhooks) if not name.startswith("_")}
    assert public == set(jhooks.__all__)
    assert all(getattr(jhooks, name).__doc__ for name in public)
    assert (PACKAGE / "py.typed").exists()


@pytest.mark.all_cases
@pytest.mark.parametrize("tool", REMOVABLE_TOOLS)
def test_a_tool_is_exported_if_its_folder_is_there(tool):
    # The tests that use it are skipped without the name, so this keeps them from hiding its loss.
    assert hasattr(jhooks, tool) == (PACKAGE / "_tools" / tool).exists()


@pytest.mark.full
@pytest.mark.parametrize("tool", REMOVABLE_TOOLS)
def test_the_library_works_without_a_tools_folder_and_export(tool, tmp_path):
    copy = tmp_path / "jhooks"
    shutil.copytree(PACKAGE, copy, ignore=shutil.ignore_patterns(tool))
    exports = (copy / "__init__.py").read_text()
    (copy / "__init__.py").write_text(re.sub(rf"from jhooks._tools.{tool} import .*", "", exports))

    command = [sys.executable, "-m", "jhooks"]
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=env)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "works  capture" in done.stdout and f"works  {tool}" not in done.stdout
