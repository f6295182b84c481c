import numpy as np
import pandas as pd
import pytest

from svmqp.data import read
from svmqp.utils.errors import InputError


@pytest.mark.parametrize("name", ["patient_nbr", "Account", "respondent", "MRN", "Order #", "obs"])
def test_distinct_integers_under_an_entity_name_are_a_possible_id(tmp_path, name):
    generator = np.random.default_rng(0)
    frame = pd.DataFrame({name: 7 * generator.permutation(40), "a": generator.random(40), "class": [0, 1] * 20})
    frame.to_csv(tmp_path / "table.csv", index=False)
    with pytest.raises(InputError, match="looks like an id"):
        read(tmp_path / "table.csv")
