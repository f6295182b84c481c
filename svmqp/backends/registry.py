"""Looking up backends and plug-ins by name. Nothing is imported until it is requested."""

import inspect
import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, Any

from svmqp.utils.errors import InputError, build_unknown_name_error, is_system_error

if TYPE_CHECKING:
    from svmqp.backends.base import Backend

BUILTIN_BACKENDS = {
    "auto": "svmqp.backends.auto:Auto",
    "primal": "svmqp.backends.qp:Primal",
    "dual": "svmqp.backends.qp:Dual",
    "smo": "svmqp.backends.smo:SMO",
    "interior": "svmqp.backends.linear.interior_point:Interior",
    "coordinate": "svmqp.backends.linear.coordinate_descent:Coordinate",
    "newton": "svmqp.backends.linear.newton:Newton",
    "platt": "svmqp.backends.platt:Platt",
    "libsvm": "svmqp.backends.external:LIBSVM",
    "liblinear": "svmqp.backends.external:LIBLINEAR",
    "intelex": "svmqp.backends.external:Intelex",
}
DEFAULT_ENGINE = "piqp"
_QP_BACKENDS = ("primal", "dual")


class BrokenPluginError(RuntimeError):
    """A plug-in exists, but loading it raised."""


@dataclass(frozen=True)
class BackendName:
    """The parts of a name such as `smo`, `dual:osqp`, `module:Class` or `dual:module:Class`."""

    backend: str
    engine: str = ""

    @classmethod
    def parse(cls, text: str) -> BackendName:
        """Split the name without importing anything. Only a `module:name` keeps its case."""
        first, _, engine = text.strip().partition(":")
        if first.lower() in BUILTIN_BACKENDS:
            return cls(first.lower(), normalize_name(engine))
        return cls(normalize_name(text))

    def __str__(self) -> str:
        return f"{self.backend}:{self.engine}" if self.engine else self.backend

    def with_engine_from(self, options: Mapping[str, Any]) -> BackendName:
        """Return the name with the engine that `options` or the default selects. An engine object adds no name."""
        if self.engine or self.backend not in _QP_BACKENDS:
            return self
        engine = options.get("engine", DEFAULT_ENGINE)
        return BackendName(self.backend, normalize_name(engine) if isinstance(engine, str) else "")

    @property
    def is_import_path(self) -> bool:
        return ":" in self.backend or ":" in self.engine

    @property
    def plugin_paths(self) -> list[str | None]:
        """The `module:name` of the backend and of the engine. Each is None where it is not a plug-in."""
        backend = None if self.backend in BUILTIN_BACKENDS else find_plugin_path(self.backend, "svmqp.backends")
        return [backend, find_plugin_path(self.engine, "svmqp.engines") if self.engine else None]


def normalize_name(name: str) -> str:
    return name.strip() if ":" in name else name.strip().lower()


def find_plugin_path(name: str, group: str) -> str | None:
    """Return `name` if it is a `module:name`, or else the target of the entry point of that name in `group`."""
    return name if ":" in name else get_entry_points(group).get(name)


def get_backend_paths() -> dict[str, str]:
    """Return each backend's `module:name` by name: svmqp's own, and then the `svmqp.backends` entry points."""
    plugins = get_entry_points("svmqp.backends")
    return BUILTIN_BACKENDS | {name: path for name, path in plugins.items() if name not in BUILTIN_BACKENDS}


def describe_backends() -> dict[str, str]:
    """Return the first line of each backend's docstring by name, or the reason that it is unavailable."""
    summaries = {}
    for name in get_backend_paths():
        try:
            summaries[name] = (inspect.getdoc(get_backend(name)) or "").partition("\n")[0]
        except (BrokenPluginError, InputError) as error:
            summaries[name] = f"Unavailable: {error}"
    return summaries


def get_entry_points(group: str) -> dict[str, str]:
    return {entry.name.lower(): entry.value for entry in entry_points(group=group)}


def load_object(path: str, category: str) -> Any:
    """Import the object at `module:name`. `category`, such as "engine", appears in error messages."""
    module = path.partition(":")[0]
    try:
        return pkgutil.resolve_name(path)
    except Exception as error:
        if is_system_error(error):
            raise
        is_module_missing = isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}.")
        is_attribute_missing = isinstance(error, AttributeError) and error.name == path.partition(":")[2]
        is_well_formed = all(part.isidentifier() for part in path.replace(":", ".").split("."))
        if is_module_missing or is_attribute_missing or not is_well_formed:
            raise InputError(f"Unknown {category} {path!r}: {error}.") from None
        raise BrokenPluginError(f"The {category} {path} failed to load: {type(error).__name__}: {error}") from error


def get_backend(backend: Any, options: Mapping[str, Any] | None = None) -> Backend:
    """Return a backend, given its name (`smo`, `dual:osqp`, `module:name`), a class or an instance."""
    from svmqp.backends.base import Backend

    options = dict(options or {})
    label = backend
    if isinstance(backend, str):
        name = BackendName.parse(backend)
        if name.engine:
            if name.backend not in _QP_BACKENDS:
                raise InputError(f"Unknown backend {backend!r}: only primal and dual take an engine.")
            options["engine"] = name.engine
        if not (path := BUILTIN_BACKENDS.get(name.backend) or find_plugin_path(name.backend, "svmqp.backends")):
            raise build_unknown_name_error("backend", name.backend, get_backend_paths())
        backend = load_object(path, "backend")
    if isinstance(backend, type) and issubclass(backend, Backend):
        return _construct_backend(backend, options)
    if not isinstance(backend, Backend):
        raise InputError(f"A backend must be a name, or a subclass or instance of svmqp.Backend, not {label!r}.")
    if options:
        raise InputError(f"The backend {backend.name} is already made, so it takes no options here.")
    return backend


def _construct_backend(backend: type[Backend], options: dict[str, Any]) -> Backend:
    parameters = inspect.signature(backend).parameters if options else {}
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for option in options.keys() - parameters.keys():
            raise build_unknown_name_error(f"{backend.__name__.lower()} option", option, parameters)
    try:
        instance = backend(**options)
    except Exception as error:
        if isinstance(error, InputError) or is_system_error(error):
            raise
        raise BrokenPluginError(f"{backend.__name__} could not be made: {type(error).__name__}: {error}") from error
    object.__setattr__(instance, "_constructor_options", options)  # a plug-in may be a frozen dataclass
    return instance
