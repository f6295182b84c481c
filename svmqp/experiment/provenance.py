"""What a run depends on: content hashes, the source of user code, package versions and the machine."""

import ast
import contextlib
import hashlib
import importlib.util
import io
import json
import pickle
import platform
import shlex
import shutil
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np
import psutil

from svmqp.backends.registry import BackendName
from svmqp.utils.errors import InputError
from svmqp.utils.parallel.threads import get_core_count

_PRESENTATION_PACKAGES = ("cli", "report", "teaching")
"""Their source has no effect on a run."""
_get_distributions = cache(metadata.packages_distributions)
_CORE_PACKAGES = ("python", "svmqp", "numpy", "scipy", "numba")
_BACKEND_PACKAGES = {
    "liblinear": ("scikit-learn",),
    "libsvm": ("scikit-learn",),
    "intelex": ("scikit-learn", "scikit-learn-intelex"),
}
_DIRECT_ENGINES = ("osqp", "piqp")
_CVXPY_SOLVER_PACKAGES = {"highs": "highspy", "gurobi": "gurobipy", "proxqp": "proxsuite", "copt": "coptpy"}


def compute_digest(*parts: Any) -> str:
    """Hash bytes, numeric arrays and JSON-serialisable values to 32 hexadecimal digits."""
    combined = hashlib.sha256()
    content: bytes | memoryview
    for part in parts:
        if isinstance(part, np.ndarray):
            combined.update(f"{part.dtype}{part.shape}".encode())
            content = np.ascontiguousarray(part).data
        else:
            content = part if isinstance(part, bytes) else json.dumps(part, sort_keys=True, default=repr).encode()
        combined.update(hashlib.sha256(content).digest())
    return combined.hexdigest()[:32]


@cache
def compute_svmqp_digest() -> str:
    """Hash svmqp's own source, because its version number does not change during development."""
    root = Path(__file__).parents[1]
    paths = [path for path in root.rglob("*.py") if path.relative_to(root).parts[0] not in _PRESENTATION_PACKAGES]
    return compute_digest(*(path.read_bytes() for path in sorted(paths)))


def compute_command_digest(command: Any) -> str:
    """Hash the program and the files that the option `command` names, so that an edited solver is run again."""
    if isinstance(command, str):
        with contextlib.suppress(ValueError):  # the engine reports an invalid command
            command = shlex.split(command, posix=sys.platform != "win32")
    arguments = list(map(str, command)) if isinstance(command, list | tuple) and command else [""]
    paths = [shutil.which(arguments[0]) or "", *arguments[1:]]
    return compute_digest(*(Path(path).read_bytes() for path in paths if Path(path).is_file()))


def get_versions(name: BackendName, extra_packages: Iterable[str] = ()) -> dict[str, str]:
    """Return the version of each installed package that a backend, such as "dual:scs", depends on."""
    packages = [*_CORE_PACKAGES, *_BACKEND_PACKAGES.get(name.backend, ()), *extra_packages]
    if name.engine in _DIRECT_ENGINES:
        packages.append(name.engine)
    elif name.engine not in ("", "command") and ":" not in name.engine:
        solver = name.engine.removeprefix("cvxpy-")
        packages += ["cvxpy", _CVXPY_SOLVER_PACKAGES.get(solver, solver)]
    return {package: version for package in packages if (version := get_version(package))}


@cache
def get_version(package: str) -> str | None:
    """Return the version of an installed distribution or of "python", and None for any other name."""
    if package == "python":
        return ".".join(platform.python_version_tuple()[:2])
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


@cache
def get_machine_info() -> dict[str, Any]:
    """Describe this machine. The host name is left out, because reports are published."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    model_names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "processor": next(model_names, "") or platform.processor() or platform.machine(),
        "cores": get_core_count(),
        "memory": psutil.virtual_memory().total,
    }


@dataclass
class SourceFiles:
    """The source code that a plug-in depends on, keyed by relative path."""

    local: dict[str, bytes] = field(default_factory=dict)
    """Files in the experiment's directory. Workers receive exactly these bytes."""
    importable: dict[str, bytes] = field(default_factory=dict)
    """Files that workers import from their own path."""
    distributions: set[str] = field(default_factory=set)
    """The installed distributions that these files import."""

    @property
    def digest(self) -> str:
        files = sorted((self.local | self.importable).items())
        return compute_digest(*(part for name_and_content in files for part in name_and_content))


@dataclass(frozen=True)
class PackedObject:
    pickled: bytes
    sources: SourceFiles
    digest: str


def pack_object(value: Any, plugins: Iterable[str | None], directory: Path, description: str) -> PackedObject:
    """Pickle `value`, and collect its source files without importing them.

    `plugins` are the modules, or `module:name` paths, that `value` refers to by name.
    """
    buffer = io.BytesIO()
    pickler = _ModuleTrackingPickler(buffer)
    try:
        pickler.dump(value)
    except (pickle.PicklingError, TypeError) as error:
        raise InputError(f"The {description} cannot be sent to a worker process: {error}.") from None
    pickled = buffer.getvalue()
    paths = list(filter(None, plugins))
    sources = _collect_sources([path.partition(":")[0] for path in paths], pickler.modules, directory)
    return PackedObject(pickled, sources, compute_digest(pickled if pickler.modules else value, paths, sources.digest))


class _ModuleTrackingPickler(cloudpickle.Pickler):
    """Records the modules that define the pickled objects."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.modules: set[str] = set()

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, ModuleType):
            self.modules.add(obj.__name__)
        elif isinstance(obj, type | FunctionType):
            self.modules.add(obj.__module__ or "")
        return super().reducer_override(obj)


def _collect_sources(plugin_modules: Iterable[str], imported_modules: Iterable[str], directory: Path) -> SourceFiles:
    """Collect each plug-in's whole package and, transitively, every imported package that is not installed."""
    sources = SourceFiles()
    plugin_packages = {module.partition(".")[0] for module in plugin_modules}
    pending = [*plugin_packages, *(module.partition(".")[0] for module in imported_modules)]
    visited = {"", "svmqp", "__main__"}
    while pending:
        if (name := pending.pop()) in visited:
            continue
        visited.add(name)
        spec, is_local = _find_module(name, directory)
        if spec is None or (name in sys.stdlib_module_names and not is_local):
            continue
        is_installed = not is_local and _is_installed(spec)
        if is_installed:
            sources.distributions.update(_get_distributions().get(name, ()))
        if name in plugin_packages or not is_installed:
            files = sources.local if is_local else sources.importable
            for relative_path, path in _list_files(spec, "*" if is_local else "*.py"):
                files[relative_path] = path.read_bytes()
                if path.suffix == ".py":
                    pending += _list_imports(files[relative_path])
    return sources


def _find_module(name: str, directory: Path) -> tuple[ModuleSpec | None, bool]:
    """Find a module as if `directory` were first on sys.path. Also return whether it is in `directory`.

    As in Python's own import, a regular module elsewhere takes precedence over a namespace package.
    """
    importlib.invalidate_caches()
    local_spec = PathFinder.find_spec(name, [str(directory.absolute())])
    if local_spec is None or not local_spec.has_location:
        with contextlib.suppress(ValueError):  # a module that was created in memory has no spec
            if (spec := importlib.util.find_spec(name)) and (spec.has_location or local_spec is None):
                return spec, False
    return local_spec, local_spec is not None


def _is_installed(spec: ModuleSpec) -> bool:
    locations = spec.submodule_search_locations or [spec.origin or ""]
    return all(Path(location).parent.name in ("site-packages", "dist-packages") for location in locations)


def _list_files(spec: ModuleSpec, pattern: str) -> Iterator[tuple[str, Path]]:
    """Yield the relative and the absolute path of each file of a module or package."""
    if spec.submodule_search_locations is None and spec.has_location:
        yield Path(str(spec.origin)).name, Path(str(spec.origin))
    for package in map(Path, spec.submodule_search_locations or ()):
        for path in package.rglob(pattern):
            relative_path = path.relative_to(package.parent)
            if path.is_file() and not any(part.startswith((".", "__pycache__")) for part in relative_path.parts):
                yield relative_path.as_posix(), path


def _list_imports(source: bytes) -> list[str]:
    """Return the top-level packages that `source` imports."""
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except SyntaxError, ValueError:  # the worker reports it on import
        return []
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom) and node.level == 0]
    return [name.partition(".")[0] for name in names]
