"""The code in the README, the docs and the docstrings runs, and what the docs quote is real."""

import ast
import doctest
import inspect
import re
import sys
import types

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import linen as nn, nnx

import jhooks
from tests.nets import REMOVABLE_TOOLS, ROOT

FILES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
PAGES = {file.relative_to(ROOT).as_posix(): file.read_text() for file in FILES}

EXAMPLE_MODEL = "docs/guides/model.md"
MAXTEXT = "docs/guides/maxtext.md"
NEEDS = {
    "docs/tutorial.md": ["huggingface_hub", "matplotlib", "tokenizers"],
    "docs/guides/huggingface.md": ["transformers"],
    "docs/guides/porting.md": ["torch"],
}


def blocks(page):
    """Each block of Python, with the block of text right after it, which is what it prints."""
    return re.findall(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", PAGES[page], re.DOTALL)


def needs_tools_of(code):
    """The mark that names the removable tools which `code` calls."""
    return pytest.mark.needs(*[tool for tool in REMOVABLE_TOOLS if f"jhooks.{tool}(" in code])


def runs():
    """Each page that has code. One that links to the example model runs in each library."""
    for page in PAGES:
        marks = [needs_tools_of(code) for code, _ in blocks(page)]
        if page in NEEDS or page.startswith("docs/guides/"):
            marks.append(pytest.mark.full)
        if "(model.md)" in PAGES[page]:
            yield pytest.param(page, "linen", marks=marks)
            yield pytest.param(page, "nnx", marks=marks)
        elif blocks(page) and page not in (EXAMPLE_MODEL, MAXTEXT):
            yield pytest.param(page, None, marks=marks)


@pytest.mark.all_cases
@pytest.mark.parametrize("page, library", list(runs()))
def test_a_pages_code_runs_and_prints_what_it_shows(page, library, optional, capsys):
    for package in NEEDS.get(page, []):
        optional(package)
    assert all("assert" in code or shown for code, shown in blocks(page)[1:])
    in_linen, in_nnx, shared = blocks(EXAMPLE_MODEL)
    setup = {"linen": [in_linen, shared], "nnx": [in_nnx, shared], None: []}[library]

    names = {"__name__": "page"}
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    for code, shown in setup + blocks(page):
        exec(compile(code, page, "exec"), names)
        printed = capsys.readouterr().out
        assert doctest.OutputChecker().check_output(shown, printed, flags), printed
    assert jhooks.list_hooks() == []


@pytest.mark.needs("watch")
def test_the_maxtext_script_runs_on_a_stand_in(monkeypatch, capsys):
    """MaxText itself is too slow to install. `maxtext_check.py` watches the real one."""

    class Layer(nnx.Module):
        def __init__(self):
            self.w = nnx.Param(jnp.full(2, 2.0))

        def __call__(self, x):
            return self.w * x, None

    class Decoder(nnx.Module):
        def __init__(self):
            self.layers = Layer()

        def __call__(self, x):
            return jax.lax.scan(lambda x, layer: layer(x), x, self.layers)[0]

    class Model(nnx.Module):
        def __init__(self):
            self.decoder = Decoder()

        def __call__(self, x):
            return self.decoder(x) @ jnp.array([1.0, -1.0])

    train = types.SimpleNamespace(main=lambda argv: jax.jit(jax.grad(Model()))(jnp.ones(2)))
    stand_in = types.SimpleNamespace(LlamaDecoderLayer=Layer, train=train)
    monkeypatch.setitem(sys.modules, "maxtext.models.llama2", stand_in)
    monkeypatch.setitem(sys.modules, "maxtext.trainers.pre_train", stand_in)
    ((code, _),) = blocks(MAXTEXT)
    exec(code, {})
    assert capsys.readouterr().out == "0 2.0\n"


def test_no_block_of_code_escapes_by_its_label():
    for text in PAGES.values():
        labels = re.findall(r"^ *```(.*)", text, re.MULTILINE)[::2]
        assert set(labels) <= {"python", "text", "sh", "{eval-rst}"}


def names_with_examples():
    for name in jhooks.__all__:
        docstring = getattr(jhooks, name).__doc__
        if ">>>" in docstring:
            yield pytest.param(name, marks=needs_tools_of(docstring))


@pytest.mark.all_cases
@pytest.mark.parametrize("name", list(names_with_examples()))
def test_a_docstrings_example_runs(name):
    names = {"jax": jax, "jnp": jnp, "nn": nn, "nnx": nnx, "optax": optax, "jhooks": jhooks}
    for test in doctest.DocTestFinder().find(getattr(jhooks, name), name, False, globs=names):
        assert doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test).failed == 0


def anchors(file):
    """The anchors that GitHub gives to the headings of a page."""
    prose = re.sub(r"```.*?```", "", file.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.all_cases
@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_index_lists_every_page():
    listed = {f"docs/{file}" for file in re.findall(r"\]\((.*?)\)", PAGES["docs/index.md"])}
    assert listed == PAGES.keys() - {"README.md", "docs/index.md"}


@pytest.mark.needs(*REMOVABLE_TOOLS)
def test_the_reference_has_every_public_name_and_member():
    directive = r"^\.\. auto\w+:: jhooks\.(\w+).*\n((?: +:.*\n)*)"
    options = dict(re.findall(directive, PAGES["docs/reference/api.md"], re.MULTILINE))
    assert sorted(options) == sorted(jhooks.__all__)

    for name in jhooks.__all__:
        cls = getattr(jhooks, name)
        if not inspect.isclass(cls):
            continue
        described = re.findall(r"^    (\w+):", inspect.getdoc(cls), re.MULTILINE)
        members = {*vars(cls), *inspect.get_annotations(cls)} - {*described}
        for member in members:
            if not member.startswith("_"):
                # Autodoc leaves out a member that has no docstring.
                assert ":members:" in options[name] and getattr(cls, member).__doc__


@pytest.mark.needs(*REMOVABLE_TOOLS)
def test_the_messages_that_troubleshooting_quotes_are_real():
    sources = [ast.parse(file.read_text()) for file in ROOT.glob("jhooks/**/*.py")]
    nodes = [node for source in sources for node in ast.walk(source)]
    strings = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))

    quotes = re.findall(r"“(.*?)”", PAGES["docs/troubleshooting.md"], re.DOTALL)
    pieces = [" ".join(piece.split()) for quote in quotes for piece in quote.split("…")]
    assert len(pieces) > 20
    assert [piece for piece in pieces if piece not in strings] == []
