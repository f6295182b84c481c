"""The kinds of SVM, and their lookup by name."""

import pkgutil
from dataclasses import fields, replace
from typing import Any

from svmqp.problems.kinds.base import Kind, Reading, Variable
from svmqp.problems.kinds.huber import Huber
from svmqp.problems.kinds.nu_svc import NuSVC
from svmqp.problems.kinds.nu_svr import NuSVR
from svmqp.problems.kinds.one_class import OneClass
from svmqp.problems.kinds.quantile import Quantile
from svmqp.problems.kinds.squared_svc import SquaredSVC
from svmqp.problems.kinds.squared_svr import SquaredSVR
from svmqp.problems.kinds.svc import SVC
from svmqp.problems.kinds.svr import SVR
from svmqp.utils.errors import InputError, build_unknown_name_error

__all__ = ["KINDS", "Kind", "Reading", "Variable", "as_kind", "resolve_kind"]

KINDS: dict[str, type[Kind]] = {
    kind.name: kind for kind in (SVC, SquaredSVC, SVR, NuSVR, NuSVC, OneClass, SquaredSVR, Quantile, Huber)
}


def as_kind(kind: Any, **parameters: Any) -> Kind:
    """Create a kind from a name, a `module:Class`, a class or an instance. Parameters that are None are ignored."""
    kind = resolve_kind(kind)
    given = {name: value for name, value in parameters.items() if value is not None}
    for name in sorted(given.keys() - _get_parameter_names(kind)):
        owners = [other for other, each in KINDS.items() if name in _get_parameter_names(each)]
        advice = f"leave it out, or use the kind {' or '.join(owners)}" if owners else "leave it out"
        raise InputError(f"The kind {kind.name} has no parameter {name}; {advice}.")
    if isinstance(kind, Kind) and not given:
        return kind
    try:
        return replace(kind, **given) if isinstance(kind, Kind) else kind(**given)
    except TypeError as error:  # a required parameter is missing, or a value has the wrong type
        raise InputError(f"The kind {kind.name} cannot be created with the parameters {given}: {error}.") from None


def resolve_kind(kind: Any) -> Kind | type[Kind]:
    """Return the class that a name or `module:Class` refers to. A Kind or a subclass is returned as it is."""
    kind = _find_kind_by_name(kind) if isinstance(kind, str) else kind
    if not (isinstance(kind, Kind) or (isinstance(kind, type) and issubclass(kind, Kind))):
        raise InputError(f"The kind must be a name, such as 'svr', or a svmqp.Kind, not {kind!r}.")
    return kind


def _find_kind_by_name(name: str) -> Any:
    if ":" in name:
        try:
            return pkgutil.resolve_name(name.strip())
        except (ImportError, AttributeError, ValueError) as error:
            raise InputError(f"Unknown kind {name!r}: {error}.") from None
    if (kind := KINDS.get(name.strip().lower().replace("_", "-"))) is None:
        raise build_unknown_name_error("kind", name, KINDS)
    return kind


def _get_parameter_names(kind: Any) -> set[str]:
    return {field.name for field in fields(kind)}
