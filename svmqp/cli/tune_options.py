"""The options of `svmqp tune`: the values of the grid, and how to search it."""

import math
import re
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from svmqp.cli.options import KindOptions, Probability, Tol
from svmqp.utils.errors import InputError

if TYPE_CHECKING:
    from svmqp.kernels.functions import Kernel

_POWER_RANGE = re.compile(r"(?P<base>[^^]+)\^(?P<first>[^:]+)(?::(?P<last>[^:]+)(?::(?P<step>[^:]+))?)?")
_MAX_POWER_COUNT = 10_000
_KERNEL_OPTIONS = ("degree", "gamma", "coef0")


def _build_values_option(*names: str, help: str) -> Any:
    return Option(*names, metavar="VALUES", help=help)


@dataclass(frozen=True)
class GridOptions(KindOptions):
    """The values to try. Each option takes a list, and may be repeated."""

    parameter: Annotated[
        list[str] | None, Option(metavar="NAME=VALUES", help="Another parameter of the kind; repeat it for each.")
    ] = None
    kernel: Annotated[str, Option(metavar="NAMES", help="One kernel, or a list such as linear,rbf.")] = "rbf"
    C: Annotated[
        list[str] | None,
        _build_values_option("--C", "-C", "--c", help="A list such as 0.1,1,10, or powers such as 2^-5:15:2."),
    ] = None
    gamma: Annotated[list[str] | None, _build_values_option(help="2^-15:3:2 by default for rbf.")] = None
    epsilon: Annotated[list[str] | None, _build_values_option(help="For svr.")] = None
    nu: Annotated[list[str] | None, _build_values_option(help="For nu-svc and nu-svr.")] = None
    degree: Annotated[list[str] | None, _build_values_option(help="For poly; 3 by default.")] = None
    coef0: Annotated[list[str] | None, _build_values_option(help="For poly; 1 by default.")] = None

    def parse_axes(self) -> dict[str, list[Any]]:
        """Return the values that were given for each parameter."""
        axes = self._parse_kind_axes()
        for name in ("C", "nu", "epsilon", *_KERNEL_OPTIONS):
            if (texts := getattr(self, name)) is not None:
                axes[name] = [value for item in _split_list(",".join(texts)) for value in _parse_values(name, item)]
                if not axes[name]:
                    raise InputError(f"The grid is empty, because --{name} gives no values.")
        return axes

    def parse_kernels(self) -> list[Kernel]:
        """Return the distinct kernels. An option for a parameter that none of them has is refused."""
        options_by_kernel = [replace(self, kernel=name) for name in _split_list(self.kernel)] or [self]
        kernels = list(dict.fromkeys(options.build_kernel() for options in options_by_kernel))
        if len(kernels) > 1 and any(kernel.is_precomputed for kernel in kernels):
            raise InputError("--kernel precomputed reads the data as a kernel matrix, so it cannot be in a list.")
        for name, values in self.parse_axes().items():
            if name in _KERNEL_OPTIONS and not any(name in kernel.parameters for kernel in kernels):
                options_by_kernel[0].build_kernel(**{name: values[0]})  # raises the error that `solve` gives
        return kernels

    def parse_kind_parameters(self) -> dict[str, Any]:
        """Return the first value of each --parameter, which is enough to build the kind."""
        return {name: values[0] for name, values in self._parse_kind_axes().items()}

    def _parse_kind_axes(self) -> dict[str, list[Any]]:
        axes: dict[str, list[Any]] = {}
        for text in self.parameter or ():
            name, separator, items = text.partition("=")
            for item in _split_list(items) or [""]:
                parsed = KindOptions(parameter=[name + separator + item]).parse_kind_parameters()[name.strip()]
                values = _parse_values("parameter", item) if _POWER_RANGE.fullmatch(item) else [parsed]
                axes.setdefault(name.strip(), []).extend(values)
            if not axes[name.strip()]:
                raise InputError(f"The grid is empty, because --parameter {text} gives no values.")
        return axes


@dataclass(frozen=True)
class SearchOptions:
    """How to search the grid."""

    cv: Annotated[str, Option(metavar="FOLDS", help="The number of folds, or loo for leave-one-out.")] = "5"
    metric: Annotated[
        str | None, Option("--metric", "--scoring", metavar="NAME", help="accuracy, or r2 for regression, by default.")
    ] = None
    test: Annotated[
        str | None, Option(metavar="FILE|FRACTION", help="Rows for a final score: a file, or a fraction such as 0.2.")
    ] = None
    no_scaling: Annotated[bool, Option("--no-scaling", help="Do not scale each feature to -1,1.")] = False
    probability: Probability = False
    tol: Tol = 1e-6
    time_limit: Annotated[float | None, Option(metavar="SECONDS", help="Then take the best setting so far.")] = None
    threads: Annotated[int | None, Option(min=1, help="All cores by default.")] = None
    memory: Annotated[
        float | None, Option(metavar="MB", help="For the folds and kernel values; half of what is free by default.")
    ] = None
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="Run the fits on a Dask cluster.")] = None

    def parse_fold_count(self) -> int | None:
        """Return the number of folds, or None for leave-one-out."""
        if self.cv.strip().lower() in ("loo", "leave-one-out"):
            return None
        try:
            return int(self.cv)
        except ValueError:
            raise InputError(f"--cv takes a number of folds, or loo for leave-one-out, not {self.cv!r}.") from None


def _split_list(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def _parse_values(option_name: str, text: str) -> list[Any]:
    """Parse a number, a name such as "scale", or BASE^FIRST:LAST:STEP."""
    if option_name == "gamma" and text.lower() in ("scale", "auto"):
        return [text.lower()]
    try:
        if not (match := _POWER_RANGE.fullmatch(text)):
            return [float(text)]
        base = float(match["base"])
        first = float(match["first"])
        last = float(match["last"] or first)
        step = float(match["step"] or 1)
        count = math.floor((last - first) / step + 1e-9) + 1
        if count <= _MAX_POWER_COUNT:
            return [math.pow(base, first + step * index) for index in range(count)]
    except ValueError, ArithmeticError:
        raise InputError(
            f"--{option_name} takes numbers such as 0.1,1,10, or powers such as 2^-5:15:2 (from 2^-5 to 2^15, "
            f"with the exponent increasing by 2), not {text!r}."
        ) from None
    raise InputError(
        f"--{option_name} {text} has {count:,} values, and the limit is {_MAX_POWER_COUNT:,}; use a larger step."
    )
