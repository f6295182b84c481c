"""The command `svmqp predict`."""

import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from svmqp.cli.options import AsJson, FileOptions, ModelFile, Overwrite, expand_option_groups
from svmqp.cli.terminal import print_json, print_output
from svmqp.utils.errors import InputError

if TYPE_CHECKING:
    import numpy as np

    from svmqp.data import Dataset
    from svmqp.models.model import Model
    from svmqp.utils.arrays import Matrix

_STANDARD_INPUT = "-"


@dataclass
class _Output:
    """The result in each of its forms."""

    columns: dict[str, np.ndarray] = field(default_factory=dict)
    json_values: dict[str, Any] = field(default_factory=dict)
    summary_blocks: list[Any] = field(default_factory=list)


@expand_option_groups
def predict(
    model: ModelFile,
    data: Annotated[str, Argument(metavar="DATA", help="A file, openml:NAME, a bundled set, or - for standard input.")],
    file: FileOptions,
    out: Annotated[Path | None, Option(metavar="FILE", help="Write CSV here, not predictions to the terminal.")] = None,
    id_column: Annotated[
        str | None, Option("--id", metavar="COLUMN", help="Copy this column of the data to the output.")
    ] = None,
    decision_values: Annotated[
        bool, Option("--decision-values", help="Also give f(x), or a score for each of many classes.")
    ] = False,
    probabilities: Annotated[
        bool, Option("--probabilities", help="Also give a calibrated model's probability for each class.")
    ] = False,
    certify: Annotated[
        bool, Option("--certify", help="Say which labels are the exact optimum's; for a regression, bound its values.")
    ] = False,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Predict with a saved model, and score it if the data has labels."""
    from svmqp.utils.files import resolve_output_path
    from svmqp.utils.tables import format_as_text

    output_path = None if out is None else resolve_output_path(out, overwrite, inputs=[model, data])
    with _open_data_source(data) as source:
        trained, dataset = file.load_model_and_data(model, source, id_column=id_column)

    output = _Output(summary_blocks=[dataset.summary()])
    _add_row_keys(output, dataset, has_dropped_rows=file.drop_missing)
    _add_predictions(output, trained, dataset)
    if decision_values:
        _add_class_columns(output, "decision_value", "decision_values", trained, trained.compute_scores(dataset.X))
    if probabilities:
        _add_class_columns(output, "probability", "probabilities", trained, trained.compute_probabilities(dataset.X))
        output.json_values["probability_labels"] = _get_labels(trained)
    if certify:
        _add_certification(output, trained, dataset.X)

    if output_path is not None:
        _write_csv(output, output_path)
    if as_json:
        print_json(output.json_values)
    elif output_path is not None:
        print_output(format_as_text([*output.summary_blocks, f"Wrote the predictions to {out}."]))
    else:  # the summary goes to the standard error, so that a pipe receives only the predictions
        print_output("\n".join(" ".join(map(str, row)).replace("\n", r"\n") for row in _iterate_rows(output)))
        print(format_as_text(output.summary_blocks), file=sys.stderr)


@contextmanager
def _open_data_source(data: str) -> Iterator[str]:
    """Yield a source for the reader. The standard input is copied to a file, because parsing takes several passes."""
    from svmqp.utils.files import create_temporary_directory

    if data != _STANDARD_INPUT:
        yield data
        return
    if sys.stdin is None:
        raise InputError("The data is -, but the standard input is closed.")
    with create_temporary_directory() as directory:
        path = directory / "stdin"
        with path.open("wb") as file:
            shutil.copyfileobj(sys.stdin.buffer, file)
        yield str(path)


def _add_row_keys(output: _Output, dataset: Dataset, has_dropped_rows: bool) -> None:
    """Add the columns by which predictions can be joined to the input."""
    if has_dropped_rows and dataset.row_indices is not None:
        output.columns["row"] = output.json_values["row_numbers"] = dataset.row_indices + 1
    if dataset.ids is not None:
        output.columns["id"] = output.json_values["ids"] = dataset.ids


def _add_predictions(output: _Output, model: Model, dataset: Dataset) -> None:
    from svmqp.report.predictions import evaluate_predictions

    predictions = model.predict_prepared(dataset.X)
    output.columns["prediction"] = predictions
    output.json_values |= {"rows": len(predictions), "accuracy": None, "unknown_labels": 0}
    can_score = dataset.y is not None
    if model.task == "novelty":
        outlier_count = (predictions < 0).sum()
        output.summary_blocks.append(
            f"{outlier_count:,} of {len(predictions):,} rows are outliers, which are marked -1."
        )
        can_score = can_score and set(dataset.y.tolist()) <= set(_get_labels(model))
    if can_score:
        report = evaluate_predictions(model, dataset.y, predictions)
        output.json_values |= report.values
        output.summary_blocks += report.blocks
    output.json_values["predictions"] = predictions


def _add_class_columns(output: _Output, column_name: str, json_key: str, model: Model, values: np.ndarray) -> None:
    """Add a vector as one column, or a matrix as a column for each class."""
    output.json_values[json_key] = values
    if values.ndim == 1:
        output.columns[column_name] = values
        return
    for label, column in zip(_get_labels(model), values.T, strict=True):
        output.columns[f"{column_name}_{label}"] = column


def _add_certification(output: _Output, model: Model, X: Matrix) -> None:
    from svmqp.models.decision_bounds import DecisionBounds

    if model.kernel.is_precomputed:
        raise InputError("--certify needs k(x, x) for each row, which a precomputed kernel's file does not have.")
    bounds = DecisionBounds(model, X)
    if model.task == "regression":
        lower, upper = bounds.bound_scores()
        columns: dict[str, Any] = {"lower": lower, "upper": upper}
        remark = f"The exact optimum's predictions lie in intervals of width at most {(upper - lower).max():.1e}."
    else:
        summary = bounds.summarize_labels()
        columns = {"certified": summary.is_certified}
        remark = str(summary)
        output.json_values |= summary.to_dict()
    output.columns |= columns
    output.json_values |= columns
    output.summary_blocks.append(remark)


def _get_labels(model: Model) -> list[Any]:
    """Return the classes, or the labels of a one-class model: −1 for an outlier and 1 for an inlier."""
    return [-1, 1] if model.classes is None else model.classes.tolist()


def _iterate_rows(output: _Output) -> Iterator[tuple[Any, ...]]:
    return zip(*(column.tolist() for column in output.columns.values()), strict=True)


def _write_csv(output: _Output, path: Path) -> None:
    from svmqp.utils.files import write_atomically
    from svmqp.utils.formatting import format_as_csv

    rows = [dict(zip(output.columns, row, strict=True)) for row in _iterate_rows(output)]
    with write_atomically(path) as file:
        file.write(format_as_csv(rows).encode())
