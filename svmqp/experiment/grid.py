"""Expand the axes of an experiment into its distinct problems and backend configurations."""

import math
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields
from itertools import product
from pathlib import Path
from typing import Any

from svmqp.backends.registry import BackendName
from svmqp.experiment.records import get_default_name
from svmqp.experiment.spec import BackendTable, Experiment, ProblemTable
from svmqp.kernels.functions import Kernel, create_kernel
from svmqp.problems.kinds import Kind, as_kind, resolve_kind
from svmqp.utils.errors import InputError, build_unknown_name_error

MAX_RUN_COUNT = 100_000
_KERNEL_PARAMETERS = ("gamma", "degree", "coef0")
_KIND_KEYS = ("epsilon", "nu")
_NON_AXIS_KEYS = ("name", "drop", "keep", "backends", "time_limit", "repeats", "parameters", *_KIND_KEYS)
"""Keys that are not axes, or that are axes of the kind."""


@dataclass(frozen=True)
class BackendConfig:
    """A backend with one value for each option."""

    label: str
    backend: Any
    options: dict[str, Any]
    seeded_label: str | None
    """The label without the seed, if the backend has several seeds."""


@dataclass(frozen=True)
class Budget:
    time_limit: float
    repeats: int


@dataclass(frozen=True)
class ProblemConfig:
    """One point of the grid. Its repr identifies it."""

    data: str
    read_options: dict[str, Any]
    """Keywords for `svmqp.read`."""
    test: float | str | None
    balanced: bool
    kind: Kind
    intercept: bool
    kernel: Kernel
    C: float | None
    tol: float
    name: str = field(repr=False)
    budgets: dict[str, Budget] = field(default_factory=dict, repr=False)
    """Keyed by the label of each backend that solves the problem."""

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that cannot be recovered from the `Problem`."""
        settings = dict(self.read_options)
        if self.balanced:
            settings["balanced"] = True
        if self.test:
            settings["test"] = self.test
        if isinstance(gamma := self.kernel.parameters.get("gamma"), str):
            settings["gamma"] = gamma
        return settings


def expand_grid(experiment: Experiment) -> tuple[list[ProblemConfig], list[BackendConfig]]:
    """Return the distinct problems, with those on the same data and kernel adjacent, and the distinct backends."""
    run_count = sum(_count_runs(experiment, table) for table in experiment.problems)
    if run_count > MAX_RUN_COUNT:
        raise InputError(
            f"The grid has {run_count:,} runs, and the limit is {MAX_RUN_COUNT:,}; split it into several experiments."
        )
    default_names = _get_default_names({data for table in experiment.problems for data in table.data})
    problems: dict[str, ProblemConfig] = {}
    backends: dict[str, BackendConfig] = {}
    for table in experiment.problems:
        budget = Budget(table.time_limit or experiment.time_limit, table.repeats or experiment.repeats)
        configs = [config for backend in table.backends or experiment.backends for config in _expand_backend(backend)]
        for config in configs:
            if repr(backends.setdefault(config.label, config)) != repr(config):
                raise InputError(f"Two different backends are called {config.label!r}; give each its own label.")
        names = dict(zip(table.data, table.name, strict=True)) if table.name else default_names
        for problem in _expand_problems(experiment, table, names):
            problems.setdefault(repr(problem), problem).budgets.update({config.label: budget for config in configs})
    return list(problems.values()), list(backends.values())


def _get_default_names(sources: Collection[str]) -> dict[str, str]:
    """Name each data source by its stem, or by its whole path if another source has the same stem."""
    stems = [get_default_name(source) for source in sources]
    return {source: stem if stems.count(stem) == 1 else source for source, stem in zip(sources, stems, strict=True)}


def _get_axes(experiment: Experiment, table: ProblemTable) -> dict[str, list[Any]]:
    axes = {name: values for name, values in table if values is not None and name not in _NON_AXIS_KEYS}
    return axes | {"tol": table.tol or experiment.tol}


def _get_kind_axes(table: ProblemTable) -> dict[str, list[Any]]:
    return {name: values for name, values in table if values and name in _KIND_KEYS} | table.parameters


def _count_runs(experiment: Experiment, table: ProblemTable) -> int:
    """Return an upper bound, which counts every parameter for every kind and kernel."""
    backends = table.backends or experiment.backends
    backend_count = sum(math.prod(map(len, backend.options.values())) for backend in backends)
    axes = [*_get_axes(experiment, table).values(), *_get_kind_axes(table).values()]
    return backend_count * math.prod(map(len, axes))


def _generate_combinations(axes: Mapping[str, list[Any]]) -> Iterator[dict[str, Any]]:
    return (dict(zip(axes, values, strict=True)) for values in product(*axes.values()))


def _expand_problems(experiment: Experiment, table: ProblemTable, names: Mapping[str, str]) -> Iterator[ProblemConfig]:
    """Yield each combination. A parameter applies only to the kernels or kinds that have it."""
    kernel_parameters = {parameter for name in table.kernel for parameter in create_kernel(name).parameters}
    _check_parameters_used(table, _KERNEL_PARAMETERS, kernel_parameters, "kernel", table.kernel)
    axes = _get_axes(experiment, table) | {"kind": _expand_kinds(table, experiment.folder)}
    column_options = {name: columns for name, columns in (("drop", table.drop), ("keep", table.keep)) if columns}
    for values in _generate_combinations(axes):
        parameters = {name: values.pop(name) for name in _KERNEL_PARAMETERS if name in values}
        data = values.pop("data")
        kind = values.pop("kind")
        C = values.pop("C", 1.0)
        yield ProblemConfig(
            data=data,
            name=names[data],
            test=values.pop("test", None),
            balanced=values.pop("balanced", False),
            kind=kind,
            intercept=values.pop("intercept"),
            kernel=create_kernel(values.pop("kernel"), **parameters),
            C=C if kind.has_C else None,
            tol=values.pop("tol"),
            read_options=values | column_options,
        )


def _expand_kinds(table: ProblemTable, directory: Path) -> list[Kind]:
    """Return each kind with each combination of its own parameters."""
    kinds = [_import_kind(kind, directory) for kind in table.kind]
    parameter_names = [[parameter.name for parameter in fields(kind)] for kind in kinds]
    used = [name for names in parameter_names for name in names]
    for name in table.parameters:
        if name not in used:
            error = build_unknown_name_error("key", name, dict.fromkeys([*used, *ProblemTable.model_fields]))
            raise InputError(
                f"No kind among {', '.join(kind.name for kind in kinds)} has the parameter {name}. {error}"
            )
    if any(kind.has_C for kind in kinds):
        used.append("C")
    _check_parameters_used(table, (*_KIND_KEYS, "C"), used, "kind", [kind.name for kind in kinds])
    axes = _get_kind_axes(table)
    return [
        as_kind(kind, **parameters)
        for kind, names in zip(kinds, parameter_names, strict=True)
        for parameters in _generate_combinations({name: values for name, values in axes.items() if name in names})
    ]


def _import_kind(kind: Any, directory: Path) -> Kind | type[Kind]:
    """Resolve a kind, whose module may be in `directory`. Unlike a backend, it is needed in this process."""
    search_path = str(directory.absolute())
    sys.path.insert(0, search_path)
    try:
        return resolve_kind(kind)
    finally:
        sys.path.remove(search_path)


def _check_parameters_used(
    table: ProblemTable, names: Iterable[str], used: Collection[str], owner: str, owner_names: list[str]
) -> None:
    for name in names:
        if getattr(table, name) is not None and name not in used:
            raise InputError(
                f"{name} is given, but no {owner} among {', '.join(owner_names)} has one; add the {owner}."
            )


def _expand_backend(table: BackendTable) -> Iterator[BackendConfig]:
    """Yield each combination of options. A label shows all options, or only the axes if the user set the label."""
    backend = str(BackendName.parse(table.name)) if isinstance(table.name, str) else table.name
    name = table.label or (backend.__name__.lower() if isinstance(backend, type) else getattr(backend, "name", backend))

    def format_label(options: Mapping[str, Any]) -> str:
        shown = [f"{key}={value}" for key, value in options.items() if not table.label or len(table.options[key]) > 1]
        return f"{name} ({', '.join(shown)})" if shown else str(name)

    has_seeds = len(table.options.get("seed", ())) > 1
    for options in _generate_combinations(table.options):
        unseeded = {key: value for key, value in options.items() if key != "seed"}
        yield BackendConfig(format_label(options), backend, options, format_label(unseeded) if has_seeds else None)
