"""The manual's Python examples."""

import re

import pytest
from helpers import REPOSITORY


@pytest.mark.parametrize("page", ["README.md", "docs/program/python.md"])
def test_the_examples_run(page, run):
    text = (REPOSITORY / page).read_text()
    examples = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert examples and run("\n".join(examples)).stderr == ""
