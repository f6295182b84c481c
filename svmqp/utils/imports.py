"""Importing on demand, and looking up the distribution that provides a module."""

import importlib
from functools import cache
from typing import Any, Literal

_DISTRIBUTION_NAMES = {"sklearn": "scikit-learn", "sklearnex": "scikit-learn-intelex"}


def import_report_module(module: Literal["display", "plots", "render.html", "render.text", "writing"]) -> Any:
    """Import a module of `svmqp.report` on demand, so that plotting and printing methods add no static dependency."""
    return importlib.import_module(f"svmqp.report.{module}")


@cache
def describe_distribution(module: str) -> str:
    """Return the name and version of the distribution that provides `module`, or "" if none does."""
    from importlib import metadata

    package = module.partition(".")[0]
    name = _DISTRIBUTION_NAMES.get(package, package)
    try:
        return f"{name} {metadata.version(name)}"
    except metadata.PackageNotFoundError:
        names = metadata.packages_distributions().get(package)  # slow, because it lists every installed file
        return f"{names[0]} {metadata.version(names[0])}" if names else ""
