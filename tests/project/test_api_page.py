"""The API page says what each public name does, also where nothing renders its docstring."""

import re

import pytest

import jhooks
from tests.nets import REMOVABLE_TOOLS, ROOT


@pytest.mark.needs(*REMOVABLE_TOOLS)
def test_every_public_name_has_one_line_of_plain_markdown():
    page = (ROOT / "docs/reference/api.md").read_text()
    prose = re.sub(r"```.*?```", "", page, flags=re.DOTALL)
    described = re.findall(r"^- `(\w+)` \w.*\.$", prose, re.MULTILINE)
    assert sorted(described) == sorted(jhooks.__all__)
