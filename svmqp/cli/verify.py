"""The `verify` command, which audits trained models and grades typed answers."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from svmqp.cli.options import (
    AsJson,
    Data,
    FileOptions,
    Overwrite,
    ProblemOptions,
    Tol,
    TrainingOptions,
    expand_option_groups,
    parse_class_weights,
)
from svmqp.cli.terminal import EXIT_BAD_INPUT, exit_with_status, print_json, print_output
from svmqp.utils.errors import InputError

if TYPE_CHECKING:
    from svmqp.auditing.result import AuditResult
    from svmqp.data import Dataset
    from svmqp.problems.problem import Problem
    from svmqp.teaching.grading import Grade, Grader


@expand_option_groups
def verify(
    data: Data,
    answers: Annotated[
        list[Path],
        Argument(metavar="ANSWER", help="A model, a text file with alpha or with w and b, or a directory of them."),
    ],
    problem_options: ProblemOptions,
    training: TrainingOptions,
    file: FileOptions,
    tol: Tol = 1e-6,
    worst: Annotated[int, Option(min=0, metavar="N", help="How many of a model's worst rows to list.")] = 5,
    csv: Annotated[Path | None, Option("--csv", "--out", metavar="FILE", help="Write the results here too.")] = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Check models or typed answers against their data."""
    from svmqp.io.api import is_model_file
    from svmqp.problems import validation
    from svmqp.teaching.grading import Outcome, format_grade_csv, format_grade_table
    from svmqp.utils.files import resolve_output_path, write_atomically

    paths = list(_expand_directories(answers, excluded=[Path(data), *filter(None, [csv])]))
    if is_model_file(data) and not is_model_file(paths[0]):
        raise InputError(f"{data} is the model, and {paths[0]} is not one; give the two in the other order.")
    csv_path = csv and resolve_output_path(csv, overwrite, [data, *paths])
    verifier = _Verifier(data, problem_options, training, file, validation.validate_positive(tol, "--tol"), worst)
    is_single_file = len(answers) == 1 and not answers[0].expanduser().is_dir()
    if is_single_file and is_model_file(paths[0]) and not csv_path:
        dataset, audit = verifier.audit_model(paths[0])
        if as_json:
            print_json(audit.to_dict())
        else:
            print_output(f"{dataset.summary()}\n{audit}")
        exit_with_status(audit.is_certified)

    grades = [(str(path), verifier.grade_file(path)) for path in paths]
    outcomes = {grade.outcome for _, grade in grades}
    footer = verifier.problem_description
    if csv_path:
        with write_atomically(csv_path) as stream:
            stream.write(format_grade_csv(grades).encode("utf-8-sig", "backslashreplace"))  # Excel needs the BOM
        footer = [*footer, f"Wrote {csv}"]
    if is_single_file and Outcome.UNREADABLE in outcomes:
        raise InputError(grades[0][1].summary)
    passed = outcomes == {Outcome.PASS}
    if as_json:
        print_json({"passed": passed, "answers": [{"file": name} | grade.to_dict() for name, grade in grades]})
    else:
        print_output(
            "\n".join([str(grades[0][1]) if is_single_file else format_grade_table(grades), "", *footer]).rstrip()
        )
    if Outcome.UNREADABLE in outcomes:
        raise Exit(EXIT_BAD_INPUT)
    exit_with_status(passed)


@dataclass
class _Verifier:
    """A model file defines its own problem. The options define that of the typed answers, which is solved once."""

    data: str
    problem_options: ProblemOptions
    training: TrainingOptions
    file: FileOptions
    tol: float
    worst_row_count: int
    problem_description: list[str] = field(default_factory=list)
    """Lines about the data and the problem. Empty until a typed answer is graded."""

    def grade_file(self, path: Path) -> Grade:
        """An error in the answer's file gives the outcome `unreadable`. One in the data or the options is raised."""
        from svmqp.io.api import is_model_file
        from svmqp.teaching.answer_file import read_answer
        from svmqp.teaching.grading import Grade, Outcome

        try:
            if not path.is_file():
                raise InputError(f"There is no answer or model file {path}.")
            if is_model_file(path):
                _, audit = self.audit_model(path)
                outcome = Outcome.PASS if audit.is_certified else Outcome.FAIL
                return Grade(outcome, audit.message, notes=(f"{audit.model}.",))
        except (InputError, OSError) as error:
            return Grade(Outcome.UNREADABLE, str(error))
        problem = self._problem
        try:
            answer = read_answer(path, problem)
        except InputError as error:
            return Grade(Outcome.UNREADABLE, str(error))
        return self._grader.grade_answer(answer)

    def audit_model(self, path: Path) -> tuple[Dataset, AuditResult]:
        from svmqp.auditing.auditor import ModelAuditor

        options = self.problem_options
        defaults = ProblemOptions()
        model, dataset = self.file.load_model_and_data(path, self.data, training_rows=True)
        kind = None if options.kind == defaults.kind else options.build_kind()
        if kind is not None and kind.name != model.kind:
            raise InputError(f"{path.name} is a model of the kind {model.kind}, not {options.kind}.")
        if options.kernel != defaults.kernel and options.build_kernel().name != model.kernel.name:
            raise InputError(f"{path.name} is a model with the {model.kernel.name} kernel, not {options.kernel}.")
        class_weight = parse_class_weights(options.weight or [])
        parameters: dict[str, Any] = {"C": options.C, "nu": options.nu, "epsilon": options.epsilon, "kind": kind}
        auditor = ModelAuditor(model, dataset.X, dataset.y, class_weight=class_weight, **parameters)
        return dataset, auditor.build_result(self.tol, self.worst_row_count)

    @cached_property
    def _problem(self) -> Problem:
        dataset = self.problem_options.read_dataset(self.data, self.training, self.file)
        problem = self.problem_options.build_problem(dataset)
        self.problem_description = [dataset.summary(), f"Problem: {problem}"]
        return problem

    @cached_property
    def _grader(self) -> Grader:
        from svmqp.teaching.grading import Grader

        return Grader(self._problem, self.tol)


def _expand_directories(paths: list[Path], excluded: list[Path]) -> Iterator[Path]:
    """Replace each directory with its files, except hidden files and those in `excluded`."""
    excluded_paths = {path.expanduser().resolve() for path in excluded}
    for path in map(Path.expanduser, paths):
        if not path.is_dir():
            yield path
            continue
        files = [
            child
            for child in sorted(path.iterdir())
            if child.is_file() and not child.name.startswith(".") and child.resolve() not in excluded_paths
        ]
        if not files:
            raise InputError(f"The directory {path} contains no answers.")
        yield from files
