"""Sphinx's settings. The README has the command that builds the site."""

import re

import jhooks

project = html_title = "jhooks"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = False
html_static_path = ["style.css"]
html_css_files = ["style.css"]
myst_heading_anchors = 3

autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
autodoc_typehints = "none"  # Spelled out, the type of `at` alone takes three lines.
napoleon_attr_annotations = False  # Some of those name private classes.
toc_object_entries_show_parents = "hide"


def add_sidebar(app, page, source):
    """Makes the sidebar from the links of index.md. GitHub would show a `toctree` as code."""
    if page != "index":
        return
    for section in source[0].split("\n## ")[1:]:
        caption = section.splitlines()[0]
        pages = "\n".join(re.findall(r"^\| \[.*?\]\((.*?)\.md\)", section, re.MULTILINE))
        source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n\n{pages}\n```\n"


def convert_backticks(app, what, name, obj, options, lines):
    """Docstrings mark code as Markdown does, and autodoc reads reStructuredText."""

    def convert(match):
        code = match[1]
        public_name = code.removesuffix("()")
        is_link = public_name in jhooks.__all__ and f"jhooks.{public_name}" != name
        markup = f":obj:`{code} <jhooks.{public_name}>`" if is_link else f"``{code}``"
        suffix = match[2]  # A letter may follow markup only after an escaped space.
        return rf"{markup}\ {suffix}" if suffix else markup

    # A span of code may cross a line break.
    lines[:] = re.sub(r"`([^`]+)`(\w?)", convert, "\n".join(lines)).split("\n")


def setup(app):
    app.connect("source-read", add_sidebar)
    app.connect("autodoc-process-docstring", convert_backticks, priority=400)  # Before Napoleon.
