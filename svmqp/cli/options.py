"""Options that several commands share, declared once as groups."""

import functools
import inspect
import math
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from svmqp.utils.errors import InputError

if TYPE_CHECKING:
    from svmqp.data import Dataset
    from svmqp.data.dataset import Task
    from svmqp.kernels.functions import Kernel
    from svmqp.models.model import Model
    from svmqp.problems.kinds import Kind
    from svmqp.problems.problem import Problem


@dataclass(frozen=True)
class FileOptions:
    """How to parse a file. These are keywords of `read` and `read_like`."""

    label: Annotated[
        str | None, Option(metavar="COLUMN", help="The label column: a name, a number from 1, or none.")
    ] = None
    drop: Annotated[str, Option(metavar="COLUMNS", help="Columns to leave out, separated by commas.")] = ""
    drop_missing: Annotated[bool, Option("--drop-missing", help="Leave out rows that have a missing value.")] = False
    header: Annotated[bool | None, Option(help="Whether the first row holds the columns' names.")] = None
    decimal: Annotated[str | None, Option(metavar="MARK", help="The decimal mark: . or ,")] = None
    encoding: Annotated[str | None, Option(help="The text encoding, if it is not UTF-8.")] = None
    sheet: Annotated[str | None, Option(help="The sheet of a workbook.")] = None
    variables: Annotated[str | None, Option(metavar="X,Y", help="The arrays of a MATLAB or npz file.")] = None
    zero_based: Annotated[
        bool | None, Option("--zero-based/--no-zero-based", help="Whether svmlight indices start at 0.")
    ] = None

    def to_keywords(self) -> dict[str, Any]:
        return _collect_given_options(self)

    def load_model_and_data(
        self, model: Path, data: str, training_rows: bool = False, id_column: str | None = None
    ) -> tuple[Model, Dataset]:
        """Load a saved model, and read the data as its training data was read."""
        from svmqp.data import read, read_like
        from svmqp.io.api import is_model_file, load_model

        if is_model_file(data) and not is_model_file(model):
            raise InputError(f"{data} is the model, and {model} is not one; give the two in the other order.")
        trained = load_model(model, zero_based=self.zero_based)
        if training_rows and trained.layout.precomputed and trained.layout.open_ended:
            from svmqp.auditing.training_data import map_to_kernel_file

            dataset = read(data, task=trained.task, precomputed=True, exact_labels=True, **self.to_keywords())
            return map_to_kernel_file(trained, dataset.layout), dataset
        return trained, read_like(
            data, trained.layout, training_rows=training_rows, id_column=id_column, **self.to_keywords()
        )


@dataclass(frozen=True)
class TrainingOptions:
    """Which rows and columns to train on, and how to scale them. These are keywords of `read`."""

    keep: Annotated[str, Option(metavar="COLUMNS", help="Columns to use even though they look like ids.")] = ""
    classes: Annotated[str | None, Option(metavar="A[,B]", help="One class against the rest, or a pair.")] = None
    exact_labels: Annotated[
        bool, Option("--exact-labels", help="Treat every distinct label as a class, even a likely typo.")
    ] = False
    standardize: Annotated[bool, Option("--standardize", help="Scale each feature to mean 0 and variance 1.")] = False
    scale_to: Annotated[
        str | None, Option(metavar="LOW,HIGH", help="Scale each feature to this range, such as -1,1.")
    ] = None
    rows: Annotated[int | None, Option(help="The size of a generated set, or of a sample of another.")] = None
    features: Annotated[int | None, Option(help="The number of features of the generated set gaussians.")] = None
    seed: Annotated[int, Option(help="The seed of a generated set or a sample.")] = 0

    def read_dataset(
        self,
        source: str,
        file: FileOptions,
        task: Task = "classification",
        precomputed: bool = False,
        many_classes: bool = False,
    ) -> Dataset:
        """Read data to train on. More than two classes are an error unless `many_classes` is set."""
        from svmqp.data import read

        dataset = read(source, task=task, precomputed=precomputed, **_collect_given_options(self), **file.to_keywords())
        if many_classes:
            dataset.require_classes()
        else:
            dataset.require_two_classes()
        return dataset


def _collect_given_options(group: Any) -> dict[str, Any]:
    return {name: value for name, value in asdict(group).items() if value not in (None, "")}


Data = Annotated[str, Argument(metavar="DATA", help="A file, openml:NAME, or a bundled set such as wdbc or moons.")]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object, and nothing else.")]
Tol = Annotated[float, Option(help="The relative duality gap to certify.")]
ModelFile = Annotated[Path, Argument(metavar="MODEL", help="A model that svmqp saved, or one from svm-train.")]
KernelName = Annotated[str, Option(help="linear, rbf, poly, sigmoid or precomputed.")]
Save = Annotated[Path | None, Option(metavar="MODEL", help="Save the model here.")]
Probability = Annotated[bool, Option("--probability", help="Calibrate the saved model's class probabilities.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace a file that exists.")]


def expand_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Replace each dataclass parameter of `command` by one option for each of its fields."""
    signature = inspect.signature(command)
    groups: dict[str, Any] = {
        name: parameter.annotation
        for name, parameter in signature.parameters.items()
        if is_dataclass(parameter.annotation)
    }
    fields = {name: inspect.signature(group).parameters for name, group in groups.items()}

    @functools.wraps(command)
    def wrapper(**values: Any) -> None:
        group_values = {name: groups[name](**{field: values.pop(field) for field in fields[name]}) for name in groups}
        command(**values, **group_values)

    parameters = [
        option.replace(kind=option.KEYWORD_ONLY)
        for name, parameter in signature.parameters.items()
        for option in (fields[name].values() if name in groups else [parameter])
    ]
    wrapper.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


@dataclass(frozen=True)
class KindOptions:
    """The options that define an SVM, except its tunable hyperparameters."""

    kind: Annotated[
        str,
        Option(help="svc, squared-svc, nu-svc, svr, squared-svr, nu-svr, quantile, huber, one-class, or MODULE:CLASS."),
    ] = "svc"
    parameter: Annotated[
        list[str] | None, Option(metavar="NAME=VALUE", help="Any other parameter of the kind; repeat it for each.")
    ] = None
    kernel: KernelName = "linear"
    no_intercept: Annotated[bool, Option("--no-intercept", help="Fix b at 0.")] = False
    balanced: Annotated[bool, Option("--balanced", help="Weight the classes so that they count equally.")] = False
    weight: Annotated[
        list[str] | None,
        Option("--weight", "--class-weight", metavar="LABEL=WEIGHT", help="A factor on one class's C; repeat it."),
    ] = None

    def read_dataset(
        self, source: str, training: TrainingOptions, file: FileOptions, many_classes: bool = False
    ) -> Dataset:
        """Read `source` for this kind's task and this kernel."""
        is_precomputed = self.kernel.strip().lower() == "precomputed"
        return training.read_dataset(source, file, self.build_kind().task, is_precomputed, many_classes)

    def resolve_class_weight(self, dataset: Dataset) -> dict[Any, float] | str | None:
        """Return the `class_weight` argument of `Problem`, keyed by the labels of `dataset`."""
        import numpy as np

        from svmqp.data.labels import find_classes

        if (self.weight or self.balanced) and dataset.task != "classification":
            option = "--weight" if self.weight else "--balanced"
            raise InputError(f"{option} is for classes, and the kind {self.kind} has none.")
        if not self.weight:
            return "balanced" if self.balanced else None
        if self.balanced:
            raise InputError("Choose either --balanced or --weight.")
        labels = np.unique(dataset.y).tolist()
        return {
            find_classes([name], labels, dataset.name)[0]: weight
            for name, weight in parse_class_weights(self.weight).items()
        }

    def build_kind(self, **parameters: Any) -> Kind:
        from svmqp.problems.kinds import as_kind

        if ":" in self.kind:
            add_working_directory_to_path()
        explicit = {name: value for name, value in parameters.items() if value is not None}
        return as_kind(self.kind, **self.parse_kind_parameters() | explicit)

    def parse_kind_parameters(self) -> dict[str, Any]:
        """Return the value of each --parameter, by name."""
        parameters = {}
        for text in self.parameter or ():
            name, _, value = text.partition("=")
            if not (name and value):
                raise InputError(f"--parameter takes NAME=VALUE, such as tau=0.5, not {text!r}.")
            parameters[name.strip()] = _parse_literal(value)
        return parameters

    def build_kernel(self, **parameters: Any) -> Kernel:
        """Build the kernel from the parameters that are not None. Raise InputError if it lacks one of them."""
        from svmqp.kernels.functions import create_kernel

        parameters = {name: value for name, value in parameters.items() if value is not None}
        kernel = create_kernel(self.kernel, **parameters)
        for name in parameters.keys() - kernel.parameters.keys():
            suggested = "rbf" if name == "gamma" else "poly"
            raise InputError(f"The {kernel.name} kernel has no {name}; drop --{name}, or add --kernel {suggested}.")
        return kernel


@dataclass(frozen=True)
class ProblemOptions(KindOptions):
    C: Annotated[
        float | None, Option("--C", "-C", "--c", help="The cost of slack, 1 by default; inf is the hard margin.")
    ] = None
    epsilon: Annotated[float | None, Option(help="For svr: the half-width of the tube, 0.1 by default.")] = None
    nu: Annotated[float | None, Option(help="For nu-svc, nu-svr and one-class; 0.5 by default.")] = None
    gamma: Annotated[str | None, Option(help="For rbf, poly, sigmoid: a number, scale (default) or auto.")] = None
    degree: Annotated[int | None, Option(help="For poly; 3 by default.")] = None
    coef0: Annotated[float | None, Option(help="For poly and sigmoid; 0 by default.")] = None

    def build_problem_arguments(self, dataset: Dataset) -> dict[str, Any]:
        """Return the keyword arguments of `Problem`."""
        return {
            "X": dataset.X,
            "y": None if dataset.task == "novelty" else dataset.y,
            "C": self.C,
            "kernel": self.build_kernel(gamma=self.gamma, degree=self.degree, coef0=self.coef0),
            "class_weight": self.resolve_class_weight(dataset),
            "kind": self.build_kind(epsilon=self.epsilon, nu=self.nu),
            "intercept": not self.no_intercept,
        }

    def build_problem(self, dataset: Dataset) -> Problem:
        from svmqp.problems.problem import Problem

        return Problem(**self.build_problem_arguments(dataset))


@dataclass(frozen=True)
class BackendOptions:
    tol: Tol = 1e-6
    time_limit: Annotated[float | None, Option(metavar="SECONDS", help="For each backend.")] = None
    threads: Annotated[int | None, Option(min=1, help="All cores by default.")] = None
    option: Annotated[
        list[str] | None,
        Option(metavar="[BACKEND.]NAME=VALUE", help="For a backend or its engine, such as dual:osqp.tighten=false."),
    ] = None

    def parse_options(self, backends: list[str]) -> dict[str, dict[str, Any]]:
        """Return each backend's options. An --option without a backend prefix applies to all."""
        options: dict[str, dict[str, Any]] = {backend: {} for backend in backends}
        for text in self.option or ():
            key, equals, value = text.partition("=")
            if not equals:
                raise InputError(f"--option takes NAME=VALUE, not {text!r}.")
            backend, _, name = key.rpartition(".")
            for target in [backend] if backend else backends:
                if target not in options:
                    raise InputError(f"--option {text} is for {backend}, which is not among {', '.join(backends)}.")
                options[target][name] = _parse_literal(value)
        return options


def parse_class_weights(texts: list[str]) -> dict[str, float]:
    """Parse each LABEL=WEIGHT of --weight. The labels stay strings."""
    weights = {}
    for text in texts:
        label, _, number = text.rpartition("=")
        try:
            weights[label] = float(number)
        except ValueError:
            weights[label] = math.nan
        if not (label and 0 <= weights[label] < math.inf):
            raise InputError(f"--weight takes a label and a number of 0 or more, such as 1=5, not {text!r}.")
    return weights


def add_working_directory_to_path() -> None:
    """Make `module:name` importable. Only that syntax calls this, so no other local file can shadow a module."""
    if (directory := str(Path.cwd())) not in sys.path:
        sys.path.append(directory)


def _parse_literal(text: str) -> Any:
    """Return `text` as a TOML value, such as a number or a list, if it is one, and otherwise unchanged."""
    import tomllib

    for spelling in (text, text.lower()):  # TOML has no True or Inf
        with suppress(tomllib.TOMLDecodeError):
            return tomllib.loads(f"value = {spelling}")["value"]
    return text
