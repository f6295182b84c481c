import arff
import numpy as np
import pandas as pd
import pytest


@pytest.fixture
def write_file(tmp_path):
    """Save text or bytes exactly as given, and return the path."""

    def write_content(content, name="data.csv"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write_content


@pytest.fixture
def make_table():
    """Make a table whose label is its last column, with further columns that are drawn from the given values."""

    def build_frame(**extra_columns):
        random = np.random.default_rng(0)
        frame = pd.DataFrame({"age": random.integers(18, 70, 40), "income": random.normal(size=40).round(3)})
        frame = frame.assign(**{name: random.choice(values, 40) for name, values in extra_columns.items()})
        return frame.assign(bought=(frame.age > 40).astype(int))

    return build_frame


@pytest.fixture
def save_frame(tmp_path):
    """Save a data frame, without its index, in the format that the suffix names."""

    def write_arff(frame, path):
        attribute_types = ["NUMERIC" if frame[name].dtype.kind in "if" else "STRING" for name in frame]
        rows = frame.astype(object).where(frame.notna(), None).to_numpy().tolist()
        attributes = list(zip(frame.columns, attribute_types, strict=True))
        path.write_text(arff.dumps({"relation": "data", "attributes": attributes, "data": rows}), encoding="utf-8")

    def write_frame(frame, suffix="csv"):
        path = tmp_path / f"table.{suffix}"
        if suffix == "arff":
            write_arff(frame, path)
        else:
            {"csv": frame.to_csv, "xlsx": frame.to_excel, "parquet": frame.to_parquet}[suffix](path, index=False)
        return path

    return write_frame


@pytest.fixture(params=["csv", "xlsx", "parquet", "arff"])
def suffix(request):
    return request.param
