"""The code in the README, the docs and the docstrings runs, and their links lead somewhere."""

import doctest
import pathlib
import re

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import linen as nn, nnx

import jhooks

ROOT = pathlib.Path(__file__).parents[1]
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
CODE = {
    name: blocks
    for name, page in PAGES.items()
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.parametrize("page", CODE)
def test_a_pages_code_runs(page):
    assert all("assert" in block for block in CODE[page][1:])
    exec(compile("\n".join(CODE[page]), page, "exec"), {"__name__": "page"})
    assert jhooks.list_hooks() == []


@pytest.mark.parametrize("name", [n for n in jhooks.__all__ if ">>>" in getattr(jhooks, n).__doc__])
def test_a_docstrings_example_runs(name):
    names = {"jax": jax, "jnp": jnp, "nn": nn, "nnx": nnx, "optax": optax, "jhooks": jhooks}
    test = doctest.DocTestParser().get_doctest(getattr(jhooks, name).__doc__, names, name, None, 0)
    assert doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(test).failed == 0


def test_links_lead_somewhere():
    for page in PAGES.values():
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists()
            if anchor:
                headings = re.findall(
                    r"^#+ (.*)", target.read_text().replace("`", ""), re.MULTILINE
                )
                assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_the_docs_name_everything_public():
    text = "".join(page.read_text() for page in PAGES.values())
    assert [name for name in jhooks.__all__ if not re.search(rf"\b{name}\b", text)] == []
