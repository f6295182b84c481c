"""Results on disk: an archive for each run, named by a hash of its inputs, and an index of the experiment's runs.

An archive is an npz file of plain arrays, one of which holds a JSON record. Nothing is pickled. In an output directory,
svmqp overwrites only the files that it wrote itself.
"""

import json
import logging
import os
import shutil
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from itertools import chain, count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock, Timeout
from pydantic import TypeAdapter

from svmqp.experiment.provenance import compute_digest
from svmqp.experiment.records import (
    FORMAT_VERSION,
    Case,
    ProblemSummary,
    ReportOptions,
    Run,
    get_default_name,
    is_drawable,
    restore_solution,
)
from svmqp.kernels.functions import create_kernel
from svmqp.problems.kinds import KINDS
from svmqp.problems.problem import Problem
from svmqp.solving.compare import Comparison, Pair
from svmqp.solving.solution import Solution
from svmqp.utils.arrays import to_dense
from svmqp.utils.errors import InputError
from svmqp.utils.files import write_atomically

PRIVATE_DIRECTORY = ".svmqp"
"""The subdirectory that holds the store and the checksums."""
REPORT_FILES = ("report.html", "report.md", "report.tex", "results.csv", "curves.csv")
FIGURE_DIRECTORY = "figures"
TABLE_DIRECTORY = "tables"
TEXT_DIRECTORY = "text"
_FIGURE_SUFFIXES = (".png", ".pdf", ".svg")


class OutputDirectory:
    """Records a checksum of each file's name and content. A file without one belongs to the user."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self._checksum_directory = self.path / PRIVATE_DIRECTORY / "receipts"

    def check_writable(self) -> None:
        """Raise InputError if a report might overwrite one of the user's files. Call this before any work."""
        for path in (
            self.path,
            *(self.path / name for name in (FIGURE_DIRECTORY, TABLE_DIRECTORY, TEXT_DIRECTORY, PRIVATE_DIRECTORY)),
        ):
            if path.exists() and not path.is_dir():
                raise InputError(f"{path} is a file, and svmqp needs a directory of that name; choose another one.")
        for name in (
            *REPORT_FILES,
            *(name for name in self._list_files(FIGURE_DIRECTORY) if name.endswith(_FIGURE_SUFFIXES)),
        ):
            self._check_replaceable(name)

    def replace_report(self, files: Mapping[str, bytes | str]) -> None:
        """Write `files`, keyed by names such as "figures/gaps.pdf", and delete the rest of any earlier report."""
        self.check_writable()
        for name in files:
            self._check_replaceable(name)
        for name, content in files.items():
            self._write_file(name, content.encode(errors="backslashreplace") if isinstance(content, str) else content)
        for name in (*REPORT_FILES, *self._list_files(FIGURE_DIRECTORY, TABLE_DIRECTORY, TEXT_DIRECTORY)):
            if name not in files and self._is_generated(name):
                (self.path / name).unlink(missing_ok=True)

    def _write_file(self, name: str, content: bytes) -> None:
        path = self.path / name
        for directory in (self._checksum_directory, path.parent):
            directory.mkdir(parents=True, exist_ok=True)
        self._get_checksum_path(name, content).touch()  # first, so that an interruption leaves no file without one
        with write_atomically(path, durable=False) as file:
            file.write(content)

    def _list_files(self, *directories: str) -> list[str]:
        return [f"{directory}/{path.name}" for directory in directories for path in (self.path / directory).glob("*")]

    def _check_replaceable(self, name: str) -> None:
        if os.path.lexists(self.path / name) and not self._is_generated(name):
            raise InputError(
                f"{self.path / name} was not written by svmqp, or has been edited since, so it will not be "
                "overwritten. Move it, or choose another directory."
            )

    def _is_generated(self, name: str) -> bool:
        path = self.path / name
        return path.is_file() and not path.is_symlink() and self._get_checksum_path(name, path.read_bytes()).exists()

    def _get_checksum_path(self, name: str, content: bytes) -> Path:
        return self._checksum_directory / compute_digest(name, content)


type Arrays = dict[str, np.ndarray]

_logger = logging.getLogger("svmqp")
_get_type_adapter: Any = cache(TypeAdapter)


@dataclass(frozen=True)
class IndexEntry:
    """A problem of the experiment, and the key of each backend's run on it, by label."""

    problem: ProblemSummary
    keys: dict[str, str]
    seeded_labels: dict[str, str] = field(default_factory=dict)
    """For each label that is one of several seeds, the label that those seeds share."""


@dataclass(frozen=True)
class Index:
    title: str
    description: str
    entries: tuple[IndexEntry, ...]
    focus: ReportOptions = field(default_factory=ReportOptions)


@dataclass(frozen=True)
class _Agreement:
    pairs: tuple[Pair, ...]


class _Archive[Record](NamedTuple):
    record: Record
    arrays: Arrays
    format: int


class Store:
    """The stored runs of one output directory."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._root = directory / PRIVATE_DIRECTORY
        self._index_path = self._root / "index.npz"

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Wait for exclusive write access. The operating system releases the lock if the process dies."""
        for name in ("runs", "agreements"):
            (self._root / name).mkdir(parents=True, exist_ok=True)
        lock = FileLock(self._root.resolve() / "lock", is_singleton=True)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            _logger.warning("Waiting for another svmqp command to finish with %s.", self._directory)
            lock.acquire()
        try:
            index = _read_archive(self._index_path, Index)  # raises for a newer format, before anything is written
            if index is not None and index.format < FORMAT_VERSION:
                self._back_up_old_format(index.format)
            yield
        finally:
            lock.release()

    def exists(self) -> bool:
        return self._index_path.exists()

    def write_index(self, index: Index) -> None:
        _write_archive(self._index_path, asdict(index), {})

    def read_run(self, key: str) -> Run | None:
        archive = _read_archive(self._get_run_path(key), Run, with_arrays=False)
        return archive and archive.record

    def write_run(self, key: str, run: Run, solution: Solution | None) -> None:
        _write_archive(self._get_run_path(key), run.to_record(), _get_solution_arrays(solution))

    def delete_run(self, key: str, entries: Sequence[IndexEntry]) -> None:
        """Delete a run, after the agreements of `entries` that were computed from it."""
        for entry in entries:
            if key in entry.keys.values():
                self._get_agreement_path(entry).unlink(missing_ok=True)
        self._get_run_path(key).unlink(missing_ok=True)

    def has_agreement(self, entry: IndexEntry) -> bool:
        return _read_archive(self._get_agreement_path(entry), _Agreement) is not None

    def write_agreement(self, entry: IndexEntry, problem: Problem) -> None:
        """Compare the entry's runs, which must all be stored."""
        runs = self._read_runs(entry, with_arrays=True)
        assert runs is not None
        self._write_pairs(entry, _restore_comparison(problem, entry.problem.tol, runs).pairs, problem)

    def write_cases(self, title: str, description: str, cases: Sequence[Case], focus: ReportOptions) -> None:
        """Store results that were computed elsewhere. Their keys hash the outcome, so no experiment reuses them."""
        with self.acquire_lock():
            entries = []
            for case in cases:
                keys = {run.backend: compute_digest(run.to_record()) for run in case.runs}
                seeded_labels = {run.backend: run.seeded_label for run in case.runs if run.seeded_label}
                entry = IndexEntry(case.problem, keys, seeded_labels)
                for run in case.runs:
                    solution = case.comparison.solutions[run.backend] if case.comparison else None
                    self.write_run(keys[run.backend], run, solution)
                self._write_pairs(entry, case.pairs, case.comparison.problem if case.comparison else None)
                entries.append(entry)
            self.write_index(Index(title, description, tuple(entries), focus))

    def read_cases(self) -> tuple[Index, tuple[Case, ...]]:
        """Return the index of the experiment that was last run here, and its finished cases."""
        directory = self._directory
        if not directory.is_dir():
            raise InputError(f"{directory} is not a directory, so it holds no results.")
        if (archive := _read_archive(self._index_path, Index)) is None:
            raise InputError(f"{directory} holds no results; make them with `svmqp run FILE --out {directory}`.")
        return archive.record, tuple(filter(None, map(self._read_case, archive.record.entries)))

    def _back_up_old_format(self, old_format: int) -> None:
        """Copy the store to a subdirectory, because its index is about to be replaced and its runs are not reused."""
        suffixes = chain([""], (f"-{number}" for number in count(2)))
        paths = (self._directory / f"format-{old_format}{suffix}" for suffix in suffixes)
        backup = next(path for path in paths if not (path / PRIVATE_DIRECTORY).exists())
        temporary = backup / f"{PRIVATE_DIRECTORY}.tmp"
        shutil.copytree(self._root, temporary, ignore=shutil.ignore_patterns("lock", "receipts"), dirs_exist_ok=True)
        temporary.rename(backup / PRIVATE_DIRECTORY)
        _logger.warning(
            "The runs in %s have format %d, which was timed differently, so none is reused. They are kept in %s.",
            *(self._directory, old_format, backup),
        )

    def _read_case(self, entry: IndexEntry) -> Case | None:
        agreement = _read_archive(self._get_agreement_path(entry), _Agreement)
        if agreement is None or (runs := self._read_runs(entry, with_arrays=bool(agreement.arrays))) is None:
            return None
        summary = entry.problem
        if not summary.name:  # formats 1 and 2
            summary = replace(summary, name=get_default_name(summary.data))
        comparison = None
        if agreement.arrays:
            comparison = _restore_comparison(_restore_problem(summary, agreement.arrays), summary.tol, runs)
        return Case(summary, tuple(run for run, _ in runs), agreement.record.pairs, comparison)

    def _read_runs(self, entry: IndexEntry, with_arrays: bool) -> list[tuple[Run, Arrays]] | None:
        """Return the entry's runs under its own labels, or None if any is missing."""
        runs = []
        for label, key in entry.keys.items():
            if (archive := _read_archive(self._get_run_path(key), Run, with_arrays)) is None:
                return None
            run = replace(
                archive.record,
                backend=label,
                seeded_label=entry.seeded_labels.get(label),
                format=min(archive.format, archive.record.format),  # a record of format 1 lacks this field
                solver_timings=archive.record.solver_timings or archive.record.timings,  # formats 1 and 2
            )
            runs.append((run, archive.arrays))
        return runs

    def _write_pairs(self, entry: IndexEntry, pairs: tuple[Pair, ...], problem: Problem | None) -> None:
        _write_archive(self._get_agreement_path(entry), asdict(_Agreement(pairs)), _get_problem_arrays(problem))

    def _get_run_path(self, key: str) -> Path:
        return self._root / "runs" / f"{key}.npz"

    def _get_agreement_path(self, entry: IndexEntry) -> Path:
        return self._root / "agreements" / f"{compute_digest(list(entry.keys.items()))}.npz"


def _write_archive(path: Path, record: Mapping[str, Any], arrays: Mapping[str, Any]) -> None:
    """Write without fsync, which is slow. A file that a power failure damages fails its checksum, and is redone."""
    text = json.dumps({"format": FORMAT_VERSION, "record": record}, default=_to_json_value)
    with write_atomically(path, durable=False) as file:
        np.savez(file, json=np.frombuffer(text.encode(), np.uint8), **arrays)


def _read_archive[Record](path: Path, record_type: type[Record], with_arrays: bool = True) -> _Archive[Record] | None:
    """Return None if the file is absent or damaged. A field that an earlier format lacks gets its default."""
    try:
        with path.open("rb") as file:
            members = np.load(file, allow_pickle=False)
            document = json.loads(members["json"].tobytes())
            arrays = {name: members[name] for name in members if with_arrays and name != "json"}
        if document["format"] in range(1, FORMAT_VERSION + 1):
            return _Archive(
                _get_type_adapter(record_type).validate_python(document["record"]), arrays, document["format"]
            )
    except FileNotFoundError, NotADirectoryError, EOFError, KeyError, ValueError, zipfile.BadZipFile:
        return None
    raise InputError(
        f"{path} has format {document['format']}, and this svmqp reads formats 1 to {FORMAT_VERSION}. "
        "Use the svmqp that wrote it, or another directory."
    )


def _to_json_value(value: Any) -> Any:
    """Convert a setting that was given in Python, such as a class label that is a numpy scalar."""
    return value.tolist() if hasattr(value, "tolist") else repr(value)


def _get_solution_arrays(solution: Solution | None) -> Arrays:
    if solution is None:
        return {}
    names = ["alpha", "beta", "w", "coef", "witness"]
    if solution.certificate is not None:
        names.append("outputs")
    return {name: array for name in names if (array := getattr(solution, name)) is not None}


def _get_problem_arrays(problem: Problem | None) -> Arrays:
    """Return the training data if a report can draw it. No other data is stored."""
    if problem is None or not is_drawable(problem):
        return {}
    return {"X": to_dense(problem.X), "y": problem.y, "weights": problem.weights}


def _restore_comparison(problem: Problem, tol: float, runs: Iterable[tuple[Run, Arrays]]) -> Comparison:
    solutions = {}
    for run, arrays in runs:
        attributes = vars(run) | arrays | {"tol": tol, "seconds": run.seconds}
        if run.has_solver_clock:
            attributes |= {"solver_seconds": run.solver_seconds, "certification_seconds": run.certification_seconds}
        if "alpha" in arrays and "beta" not in arrays:  # format 1, which has only classifiers
            attributes["beta"] = arrays["alpha"] * problem.y
        solutions[run.backend] = restore_solution(problem, attributes)
    return Comparison(problem, solutions)


def _restore_problem(summary: ProblemSummary, arrays: Arrays) -> Problem:
    parameters = {name: value for name in ("gamma", "degree", "coef0") if (value := getattr(summary, name)) is not None}
    problem = Problem(
        arrays["X"],
        None if summary.task == "novelty" else arrays["y"],
        summary.C if summary.has_C else None,
        create_kernel(summary.kernel, **parameters),
        arrays["weights"],
        kind=KINDS[summary.kind](**summary.kind_parameters),
        intercept=summary.intercept,
    )
    # The class names are set afterwards, because as strings they might sort in the other order and swap the classes.
    classes = None if summary.class_names is None else np.array(summary.class_names)
    return Problem.from_validated(**vars(problem) | {"classes": classes, "feature_names": summary.feature_names})
