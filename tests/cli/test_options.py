import math

import pytest

from svmqp.cli.options import BackendOptions


@pytest.mark.parametrize(
    ("text", "expected"),
    [('["MySolver", "-X"]', ["MySolver", "-X"]), ("SCS", "SCS"), ("False", False), ("Inf", math.inf), ("1E-3", 1e-3)],
)
def test_option_value_is_parsed_and_strings_keep_their_case(text, expected):
    assert BackendOptions(option=[f"name={text}"]).parse_options(["smo"]) == {"smo": {"name": expected}}
