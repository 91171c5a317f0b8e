"""The manual's Python examples."""

import re
from pathlib import Path

import pytest


@pytest.mark.parametrize("page", ["README.md", "docs/program/python.md"])
def test_the_examples_run(page, run):
    text = (Path(__file__).parents[2] / page).read_text()
    examples = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert examples and run("\n".join(examples)).stderr == ""
