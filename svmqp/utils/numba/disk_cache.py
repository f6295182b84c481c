"""The disk cache of compiled code: its directories, its files, and the stamp that invalidates them."""

import errno
import hashlib
import inspect
import pickle
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numba
from numba.core import caching, serialize
from numba.core.runtime import rtsys

from svmqp.utils.files import write_atomically

_CONFIGURED_DIRECTORY: str = numba.config.CACHE_DIR  # type: ignore[attr-defined]
"""The value of NUMBA_CACHE_DIR."""
_READ_ONLY_ERRNOS = (errno.EACCES, errno.EPERM, errno.EROFS)
_TOP_LEVEL_IMPORT = re.compile(r"^(?:from ([\w.]+) )?import (\([^)]*\)|.*)", re.MULTILINE)


class _Locator(caching.InTreeCacheLocator):
    """Accepts every function. numba's own locators reject a directory that can be read but not written."""

    def ensure_cache_path(self) -> None:
        pass


class _CacheImpl(caching.CompileResultCacheImpl):
    _locator_classes = (_Locator,)  # type: ignore[assignment]


class CodeCache(caching.FunctionCache):
    """The machine code of one function."""

    _impl_class = _CacheImpl

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file = CacheFiles(function, ".nbc")

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """Load the code with only numba's runtime. numba would first import its whole compiler, at every start."""
        rtsys.initialize(target_context)
        return self._load_overload(sig, target_context)


class CacheFiles:
    """One file for each signature of a function, which begins with the stamp of its source.

    numba's own layout has an index for each function. Concurrent processes lose each other's entries in it, and it is
    unpickled before its stamp is checked, which fails once a class in a signature has moved.
    """

    def __init__(self, function: Callable[..., Any], suffix: str) -> None:
        self._function = function
        self._suffix = suffix
        self._stamp = _compute_source_stamp(function.__module__)

    def load(self, key: Any) -> Any:
        for path in self._get_paths(key):
            with suppress(OSError, EOFError, pickle.UnpicklingError), path.open("rb") as file:
                if file.read(len(self._stamp)) == self._stamp:
                    stored_key, code = pickle.load(file)
                    if stored_key == key:
                        return code
        return None

    def save(self, key: Any, code: Any) -> None:
        """Write to the first writable directory. After any other error, a later run just compiles again."""
        for path in self._get_paths(key):
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                with write_atomically(path, durable=False) as file:
                    file.write(self._stamp + serialize.dumps((key, code)))
                return
            except OSError as error:
                if error.errno not in _READ_ONLY_ERRNOS:
                    return

    def _get_paths(self, key: Any) -> list[Path]:
        function = self._function
        signature, target, (_, closure_hash) = key
        digest = hashlib.sha256(f"{signature}{target}{closure_hash}".encode()).hexdigest()[:16]
        name = f"{function.__module__.rpartition('.')[2]}.{function.__name__.strip('<>')}-{digest}{self._suffix}"
        return [directory / name for directory in _get_cache_directories(function)]


def _get_cache_directories(function: Callable[..., Any]) -> list[Path]:
    """Return the directory in NUMBA_CACHE_DIR or else beside the source, and then the one in the user's own cache."""
    shared_locator = caching.UserProvidedCacheLocator if _CONFIGURED_DIRECTORY else caching.InTreeCacheLocator
    locators = (shared_locator, caching.UserWideCacheLocator)
    return [Path(locator(function, inspect.getfile(function)).get_cache_path()) for locator in locators]


def find_writable_cache_directory() -> Path | None:
    """Return the directory under which new machine code is stored, or None if it cannot be stored."""
    shared_directory, user_directory = _get_cache_directories(find_writable_cache_directory)
    shared_root = Path(_CONFIGURED_DIRECTORY) if _CONFIGURED_DIRECTORY else Path(__file__).parents[2]
    for directory, root in ((shared_directory, shared_root), (user_directory, user_directory.parent)):
        with suppress(OSError):
            directory.mkdir(parents=True, exist_ok=True)
            TemporaryFile(dir=directory).close()
            return root
    return None


@cache
def _compute_source_stamp(module_name: str) -> bytes:
    """Hash a module and every module of its package that it imports, directly or not.

    numba copies callees, intrinsics and constants into the machine code, but its own stamp covers only one file.
    """
    digests: dict[str, bytes] = {}
    pending = [module_name]
    while pending:
        name = pending.pop()
        if name not in digests:
            digests[name], imported_names = _scan_module(name)
            pending += imported_names
    versions = f"{numba.__version__} {sys.implementation.cache_tag}".encode()
    return hashlib.sha256(versions + b"".join(digests[name] for name in sorted(digests))).digest()


@cache
def _scan_module(module_name: str) -> tuple[bytes, list[str]]:
    """Return a hash of the source and numeric constants, and the package's modules that are imported at top level."""
    module = sys.modules[module_name]
    source = Path(inspect.getfile(module)).read_text(encoding="utf-8")
    constants = [value for value in list(vars(module).values()) if isinstance(value, int | float)]
    names = []
    for parent, members in _TOP_LEVEL_IMPORT.findall(source):  # parsing the source would slow down every start
        for member in re.findall(r"(?:^|[(,])\s*([\w.]+)", members):
            # A package's __init__ is left out if only a submodule is imported. It may not have finished importing.
            is_submodule = f"{parent}.{member}" in sys.modules
            names.append(f"{parent}.{member}" if is_submodule else parent or member)
    package = module_name.partition(".")[0]
    imported_names = [name for name in names if name.startswith(f"{package}.") and _has_source_file(name)]
    return hashlib.sha256(f"{source}{constants}".encode()).digest(), imported_names


def _has_source_file(module_name: str) -> bool:
    return getattr(sys.modules.get(module_name), "__file__", None) is not None
