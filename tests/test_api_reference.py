"""Every public name is in the API reference, with a complete numpydoc docstring."""

import inspect
import re
from pathlib import Path

import pytest

import svmqp

API_PAGE = Path(__file__).parent.parent / "docs" / "api.rst"


def get_section_titles(public_object):
    return set(re.findall(r"^(\w[\w ]*)\n-{3,}$", inspect.getdoc(public_object), re.MULTILINE))


def test_reference_lists_every_public_name():
    assert set(svmqp.__all__) - set(API_PAGE.read_text(encoding="utf-8").split()) == set()


@pytest.mark.parametrize("name", svmqp.__all__)
def test_docstring_has_example(name):
    assert "Examples" in get_section_titles(getattr(svmqp, name))


@pytest.mark.parametrize("name", [name for name in svmqp.__all__ if name.islower()])
def test_function_docstring_describes_parameters_and_result(name):
    function = getattr(svmqp, name)
    signature = inspect.signature(function)
    described = " ".join(re.findall(r"^([*\w, ]+?)(?: : .*)?\n {4}", inspect.getdoc(function), re.MULTILINE))
    assert set(signature.parameters) - set(re.findall(r"\w+", described)) == set()
    assert signature.return_annotation is None or "Returns" in get_section_titles(function)
