"""The schema of an experiment, in TOML or in Python. docs/experiments.md describes each key."""

import os
import tomllib
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from svmqp.experiment.records import DEFAULT_SHIFT
from svmqp.problems.kinds import KINDS
from svmqp.solving.compare import DEFAULT_BACKENDS
from svmqp.utils.errors import InputError, build_unknown_name_error

_BUILT_IN_PARAMETERS = {parameter.name for kind in KINDS.values() for parameter in fields(kind)}


def _as_list(value: Any) -> list[Any]:
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(value) if isinstance(value, list | tuple | range) else [value]


def _parse_infinity(value: Any) -> Any:
    return float("inf") if isinstance(value, str) and value.lower() == "inf" else value


def _path_to_str(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _range_to_str(value: Any) -> Any:
    """Convert a pair of numbers to "low,high", so that it is one range and not an axis."""
    is_pair = isinstance(value, list | tuple) and len(value) == 2 and all(isinstance(end, int | float) for end in value)
    return f"{value[0]},{value[1]}" if is_pair else value


def _as_backend_table(backend: Any) -> Any:
    return backend if isinstance(backend, dict) else {"name": backend}


def _as_problem_filter(problem: Any) -> Any:
    return problem if isinstance(problem, dict) else {"data": _path_to_str(problem)}


def _as_metric_table(metrics: Any) -> Any:
    """Key a list of metrics by the names of their functions."""
    if isinstance(metrics, dict):
        return metrics
    table: dict[str, Any] = {}
    for metric in _as_list(metrics):
        name = metric.rpartition(":")[2] if isinstance(metric, str) else getattr(metric, "__name__", "metric")
        if table.setdefault(name, metric) is not metric:
            raise ValueError(f"two metrics are called {name!r}; give them as a table, each under a name of its own.")
    return table


def _validate_metric(metric: Any) -> Any:
    if not (callable(metric) or (isinstance(metric, str) and ":" in metric)):
        raise ValueError(f"a metric is a function, or its name as 'module:function', not {metric!r}.")
    return metric


def _validate_test_set(test: Any) -> Any:
    if not (isinstance(test, str | os.PathLike) or (isinstance(test, float) and 0 < test < 1)):
        raise ValueError(f"this should be a fraction of the rows, between 0 and 1, or a file, not {test!r}.")
    return _path_to_str(test)


def _normalize_measure(name: str) -> str:
    """A figure has one clock, which is that of `solver_seconds`."""
    return "seconds" if name == "solver_seconds" else name


type List[Value] = Annotated[list[Value], BeforeValidator(_as_list)]
type Axis[Value] = Annotated[list[Value], BeforeValidator(_as_list), Field(min_length=1)]
Name = Annotated[str, Field(min_length=1)]
Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_parse_infinity)]
Tolerance = Annotated[float, Field(gt=0, lt=1)]
Ranges = Annotated[Axis[Annotated[str, BeforeValidator(_range_to_str)]], BeforeValidator(_range_to_str)]
DataSource = Annotated[str, BeforeValidator(_path_to_str)]
TestSet = Annotated[Any, BeforeValidator(_validate_test_set)]
ProblemFilter = Annotated[dict[str, Any], BeforeValidator(_as_problem_filter)]
Measure = Annotated[str, AfterValidator(_normalize_measure)]
Metrics = Annotated[dict[str, Annotated[Any, BeforeValidator(_validate_metric)]], BeforeValidator(_as_metric_table)]


class _Table(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, validate_default=True)

    @model_validator(mode="before")
    @classmethod
    def _validate_keys(cls, table: Any) -> Any:
        if isinstance(table, dict) and (keys := [key for key in table if key not in cls.model_fields]):
            return cls._handle_extra_keys(table, keys)
        return table

    @classmethod
    def _handle_extra_keys(cls, table: dict[str, Any], keys: list[str]) -> dict[str, Any]:
        raise build_unknown_name_error("key", keys[0], cls.model_fields)


class BackendTable(_Table):
    name: Any
    """A name or `module:name`; in Python, also a Backend or its class."""
    label: Name | None = None
    options: dict[str, Axis[Any]] = {}


Backends = Axis[Annotated[BackendTable, BeforeValidator(_as_backend_table)]]


class ProblemTable(_Table):
    """A grid of problems. An omitted key has the default of `svmqp.read`, the kernel, the kind or the experiment."""

    data: Axis[DataSource]
    name: List[Name] | None = None
    """One for each entry of `data`. This list is not an axis."""
    label: Axis[Any] | None = None
    drop: List[Any] | None = None
    """This list is not an axis."""
    keep: List[Any] | None = None
    """This list is not an axis."""
    encoding: Axis[str] | None = None
    header: Axis[bool] | None = None
    decimal: Axis[str] | None = None
    sheet: Axis[str] | None = None
    variables: Axis[str] | None = None
    zero_based: Axis[bool] | None = None
    classes: Axis[Any] | None = None
    rows: Axis[Count] | None = None
    features: Axis[Count] | None = None
    seed: Axis[Annotated[int, Field(ge=0)]] | None = None
    standardize: Axis[bool] | None = None
    scale_to: Ranges | None = None
    drop_missing: Axis[bool] | None = None
    exact_labels: Axis[bool] | None = None
    test: Axis[TestSet] | None = None

    kind: Axis[Any] = ["svc"]
    """A name or `module:name`; in Python, also a Kind."""
    epsilon: Axis[float] | None = None
    nu: Axis[float] | None = None
    parameters: dict[str, Axis[Any]] = {}
    """The other parameters of the kinds. They may also be given as keys of this table."""
    intercept: Axis[bool] = [True]
    balanced: Axis[bool] | None = None
    kernel: Axis[str] = ["linear"]
    gamma: Axis[Any] | None = None
    degree: Axis[int] | None = None
    coef0: Axis[float] | None = None
    C: Axis[Positive] | None = None

    tol: Axis[Tolerance] | None = None
    backends: Backends | None = None
    time_limit: Positive | None = None
    repeats: Count | None = None

    @classmethod
    def _handle_extra_keys(cls, table: dict[str, Any], keys: list[str]) -> dict[str, Any]:
        """Move the keys that may be a kind's parameters to `parameters`. They are checked once it has been imported."""
        parameters = table.get("parameters", {})
        has_user_kind = any(not isinstance(kind, str) or ":" in kind for kind in _as_list(table.get("kind", [])))
        unknown_keys = [] if has_user_kind else [key for key in keys if key not in _BUILT_IN_PARAMETERS]
        if unknown_keys or not isinstance(parameters, dict):
            return super()._handle_extra_keys(table, unknown_keys or keys)
        known = {key: value for key, value in table.items() if key not in keys}
        return known | {"parameters": parameters | {key: table[key] for key in keys}}

    @model_validator(mode="after")
    def _validate_names(self) -> ProblemTable:
        if self.name is not None and len(self.name) != len(self.data):
            raise ValueError(
                f"name needs one entry for each data set, which is {len(self.data)}, not {len(self.name)}."
            )
        return self


class FigureTable(_Table):
    name: Name
    x: Measure = "seconds"
    y: Measure = "suboptimality"
    problems: Axis[ProblemFilter] | None = None
    backends: Axis[str] | None = None


class Experiment(_Table):
    """A grid of problems and backends. The keywords are the keys of the TOML file, with a dict for each table.

    Parameters
    ----------
    title, description : str
        The text that opens the report.
    backends : list, default=["primal", "dual", "smo"]
        Each is a name, a `Backend`, or a dict with the keys ``name``, ``label`` and ``options``.
    tol : float or list of float, default=1e-6
        The relative duality gap to certify.
    time_limit : float, default=600
        The limit for each solve, in seconds.
    repeats : int, default=1
        The number of timed solves of each backend on each problem.
    threads : int, default=1
        The number of threads for every backend.
    trace : bool, default=True
        Record a convergence curve during the timed solves.
    polish : bool, default=True
        If False, svmqp polishes the candidates of no backend.
    problems : list of dict
        Each is a grid of problems, such as ``{"data": "moons", "C": [1, 10]}``.
    metrics : list or dict, optional
        Further scores. Each is a function of ``(model, X, y)``, or its ``module:name``.
    accuracies : list of float, optional
        The suboptimalities to which the report gives the time.
    shift : float, default=0.01
        The seconds that are added to each time in the shifted geometric mean.
    figures : list of dict, optional
        Further figures for the report, with the keys ``name``, ``x``, ``y``, ``problems`` and ``backends``.

    Attributes
    ----------
    folder : pathlib.Path
        The base directory of relative paths and plug-in modules.

    Examples
    --------
    >>> import svmqp
    >>> experiment = svmqp.Experiment(backends=["dual", "smo"], problems=[{"data": "moons", "C": [1, 10]}])
    >>> experiment.problems[0].C
    [1.0, 10.0]
    """

    title: str = "Experiment"
    description: str = ""
    backends: Backends = DEFAULT_BACKENDS  # type: ignore[assignment]
    tol: Axis[Tolerance] = [1e-6]
    time_limit: Positive = 600.0
    repeats: Count = 1
    threads: Count = 1
    trace: bool = True
    polish: bool = True
    problems: Axis[ProblemTable]
    metrics: Metrics = {}
    accuracies: Axis[Tolerance] | None = None
    shift: Annotated[float, Field(ge=0, allow_inf_nan=False)] = DEFAULT_SHIFT
    figures: List[FigureTable] = []

    _directory: Path = Path()

    def __init__(self, /, **keys: Any) -> None:
        try:
            super().__init__(**keys)
        except ValidationError as error:
            raise InputError("\n".join(map(_format_validation_error, error.errors()))) from None

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Experiment:
        """Read an experiment from a TOML file.

        Parameters
        ----------
        path : str or path-like
            The file. Relative paths in it start from its directory.

        Returns
        -------
        Experiment
        """
        path = Path(path)
        try:
            experiment = cls(**tomllib.loads(path.read_text(encoding="utf-8-sig")))
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}.") from None
        except UnicodeDecodeError:
            raise InputError(f"{path} is not UTF-8 text; save it as UTF-8.") from None
        except tomllib.TOMLDecodeError as error:
            raise InputError(f"{path} is not valid TOML: {error}. Put text, and above all a path, in '…'.") from None
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        experiment._directory = path.absolute().parent
        return experiment

    @property
    def folder(self) -> Path:
        """The directory of the TOML file, or else the working directory."""
        return self._directory


def _format_validation_error(error: Any) -> str:
    """Format a pydantic error as in "problems 2, C: this should be greater than 0, not -1"."""
    path = list(error["loc"])
    if path and isinstance(path[-1], int) and not isinstance(error["input"], dict):
        path.pop()  # the message quotes the value, so its index is redundant
    location = "".join(f" {key + 1}" if isinstance(key, int) else f", {key}" for key in path).removeprefix(", ")
    match error["type"]:
        case "value_error":
            message = str(error["ctx"]["error"])
        case "missing":
            message = "this key is required."
        case "too_short":
            message = "the list is empty."
        case "model_type":
            message = f"this should be a table, not {error['input']!r}."
        case _:
            message = f"{error['msg'].replace('Input', 'this', 1)}, not {error['input']!r}."
    return f"{location}: {message}" if location else message
