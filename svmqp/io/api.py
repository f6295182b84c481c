"""`save_model` and `load_model`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from svmqp.data import Dataset
from svmqp.io.libsvm import is_libsvm_model, read_libsvm_model
from svmqp.io.model_file import CALLABLE_KERNEL_ERROR, is_svmqp_model, read_model, write_model
from svmqp.models.model import Model
from svmqp.solving.solution import Solution
from svmqp.utils.errors import InputError
from svmqp.utils.files import PathLike, resolve_output_path, write_atomically


def save_model(model: Any, path: PathLike, data: Dataset | None = None) -> None:
    """Save a trained model of any kind in a file that holds no code.

    Parameters
    ----------
    model : Solution, Model or fitted estimator
        The estimator is an SVM from svmqp, scikit-learn or intelex. It may be the best estimator of a search, follow
        scikit-learn's affine scalers in a pipeline, and be wrapped in ``CalibratedClassifierCV(ensemble=False)``.
    path : str or path-like
        The file to write. An svmqp model there is replaced, but no other file is.
    data : Dataset, optional
        What `read` returned for the training data. The model then keeps its column names, its selection of columns
        and classes, its one-hot encoding and its scaling.

    Examples
    --------
    >>> import svmqp
    >>> data = svmqp.read("iris", standardize=True)
    >>> svmqp.save_model(svmqp.SVC().fit(data.X, data.y), "iris.model", data)
    >>> svmqp.load_model("iris.model").predict([[5.1, 3.5, 1.4, 0.2]]).tolist()
    [0]
    """
    converted = convert_to_model(model, data)
    with write_atomically(resolve_model_path(path)) as file:
        write_model(converted, file)


def load_model(path: PathLike, *, zero_based: bool | None = None) -> Model:
    """Load a model from svmqp or from LIBSVM's svm-train. Nothing in the file is executed.

    Parameters
    ----------
    path : str or path-like
        The model file.
    zero_based : bool, optional
        Whether a LIBSVM model's indices start at 0. By default they do only if the file uses the index 0.

    Returns
    -------
    Model

    Raises
    ------
    InputError
        If the file is missing, damaged, or not a supported model.

    Examples
    --------
    >>> import svmqp
    >>> svmqp.save_model(svmqp.solve(svmqp.Problem([[-1], [1]], ["no", "yes"])), "tiny.model")
    >>> svmqp.load_model("tiny.model").classes.tolist()
    ['no', 'yes']
    """
    path = Path(path).expanduser()
    if not path.is_file():
        raise InputError(f"There is no model file {path}.")
    if is_svmqp_model(path):
        return read_model(path)
    if is_libsvm_model(path):
        return read_libsvm_model(path, zero_based)
    with path.open("rb") as file:
        if file.read(64).split()[:1] == [b"solver_type"]:
            raise InputError(f"{path.name} is a model from LIBLINEAR; svmqp reads its own and those of LIBSVM.")
    raise InputError(
        f"{path.name} is not a model from svmqp or from LIBSVM's svm-train, or is cut off or damaged at its start."
    )


def is_model_file(path: PathLike) -> bool:
    """Return whether the file starts as a model from svmqp or LIBSVM does."""
    path = Path(path).expanduser()
    return path.is_file() and (is_svmqp_model(path) or is_libsvm_model(path))


def resolve_model_path(path: PathLike) -> Path:
    """Return the path to save to, or raise InputError if a file other than an svmqp model is there."""
    output_path = resolve_output_path(path, overwrite=True)
    if output_path.exists() and output_path.stat().st_size and not is_svmqp_model(output_path):
        raise InputError(f"{path} exists and is not an svmqp model, so it was not replaced; choose another name.")
    return output_path


def convert_to_model(source: Any, data: Dataset | None = None) -> Model:
    """Return a `Model` that needs none of the user's code. The arguments are those of `save_model`."""
    if isinstance(source, Model):
        model = source
    elif isinstance(source, Solution):
        model = source.model
    else:
        from svmqp.io.sklearn import extract_model  # imports scikit-learn

        model = extract_model(source)
    if model.kernel.is_user_defined:
        raise InputError(CALLABLE_KERNEL_ERROR)
    return model if data is None else _attach_layout(model, data)


def _attach_layout(model: Model, data: Dataset) -> Model:
    if not isinstance(data, Dataset):
        raise InputError(f"data must be what svmqp.read returned, not a {type(data).__name__}.")
    if data.X.shape[1] != model.layout.features:
        raise InputError(f"{data.name} has {data.X.shape[1]:,} features, and the model {model.layout.features:,}.")
    if data.scaling and model.layout.scaling and data.scaling != model.layout.scaling:
        raise InputError("The data was scaled both by svmqp.read and by the model; keep one of the two.")
    return replace(model, layout=replace(data.layout, task=model.task, scaling=data.scaling or model.layout.scaling))
