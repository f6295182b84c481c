"""Grade typed answers, recognise common mistakes, and format the grades."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from fractions import Fraction
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from svmqp.certificate import Certificate, certify
from svmqp.problems.problem import Problem
from svmqp.teaching.answer_checker import AnswerChecker
from svmqp.teaching.answer_file import MULTIPLIER_FIELDS, SYMBOLS, Answer
from svmqp.teaching.optimum import Optimum, compute_optimum, solve_tightly
from svmqp.utils.errors import InputError
from svmqp.utils.formatting import MAX_SIGNIFICANT_DIGITS, format_as_csv, format_count
from svmqp.utils.tables import Table, format_as_text

_MAX_REPORTED_DIGITS = 12
_MAX_ALTERNATIVE_PROBLEM_ROWS = 200
_ALTERNATIVE_PROBLEM_TIME_LIMIT = 5
_HALF = Fraction(1, 2)


class Outcome(StrEnum):
    PASS = "pass"
    FAIL = "fail"
    UNREADABLE = "unreadable"


@dataclass(frozen=True)
class Grade:
    outcome: Outcome
    summary: str
    """What passed and how accurately, or else the common mistake or the first fault."""
    faults: tuple[str, ...] = ()
    mistake: str | None = None
    digits: int | None = None
    """The number of correct digits of a rounded answer. None for an exact or a wrong one."""
    notes: tuple[str, ...] = ()
    unchecked: tuple[str, ...] = ()
    """The names, columns and lines of the answer that were not checked."""

    @property
    def passed(self) -> bool:
        return self.outcome is Outcome.PASS

    @property
    def unchecked_notes(self) -> tuple[str, ...]:
        return (f"Not checked: {', '.join(self.unchecked)}.",) if self.unchecked else ()

    def to_dict(self) -> dict[str, Any]:
        return {
            "result": str(self.outcome),
            "passed": self.passed,
            "summary": self.summary,
            "faults": self.faults,
            "slip": self.mistake,
            "digits": self.digits,
            "notes": self.notes + self.unchecked_notes,
        }

    def __str__(self) -> str:
        faults = self.faults if self.mistake else self.faults[1:]  # otherwise the first fault is the summary
        lines = [f"{self.outcome.upper()}: {self.summary}", *(f"  {fault}." for fault in faults)]
        return "\n".join([*lines, *self.notes, *self.unchecked_notes])


class CommonMistake(NamedTuple):
    """A mistake is recognised by undoing it, and finding that the answer then passes."""

    description: str
    factors: dict[str, Any]
    """The factor for each field that undoes the mistake."""
    C: float | None = None
    """The C of the problem that was solved by mistake, if it differs."""


class Grader:
    """Solves a problem once, and grades any number of answers to it."""

    def __init__(self, problem: Problem, tol: float = 1e-6) -> None:
        """`tol` is the gap at which a solver's output passes although it is not the optimum, rounded."""
        self._problem = problem
        self._tol = tol
        self._required_digits = max(math.ceil(-math.log10(tol) - 1e-9), 1)
        self._solution = solve_tightly(self._problem)
        self._optimum = compute_optimum(self._solution)
        self._optima_by_C = {problem.C: self._optimum}
        if self._optimum is None and self._solution.witness is None:
            raise InputError(f"No answer can be checked, because the problem was not solved. {self._solution.message}")

    def grade_answer(self, answer: Answer) -> Grade:
        grade = self._optimum and self._grade_if_correct(self._optimum, answer)
        return replace(grade or self._diagnose_failure(answer), unchecked=answer.unchecked)

    def _grade_if_correct(self, optimum: Optimum, answer: Answer) -> Grade | None:
        *others, last = (SYMBOLS[name] for name in answer.fields)
        subject = f"{', '.join(others)} and {last} are" if others else f"{last} is"
        # A solver prints more digits than are correct. It needs as many as tol implies, or else a gap within tol.
        is_solver_output = any(self._required_digits < field.digits < math.inf for field in answer.fields.values())
        variants = [answer, answer.limit_digits(self._required_digits)] if is_solver_output else [answer]
        for scale in _generate_scales(optimum, answer):
            if optimum.arithmetic.is_exact and AnswerChecker(optimum, answer.to_exact(), scale).is_optimal:
                return Grade(Outcome.PASS, f"{subject} exactly right.")
            for variant in variants:
                checker = AnswerChecker(optimum, variant, scale)
                if (
                    checker.is_optimal
                    and (digits := int(min(checker.count_correct_digits(), _MAX_REPORTED_DIGITS))) > 0
                ):
                    return Grade(Outcome.PASS, f"{subject} right to {format_count(digits, 'digit')}.", digits=digits)
            if is_solver_output and (certificate := self._certify_answer(optimum, answer, scale)) is not None:
                summary = f"{subject} certified: the gap is {certificate.gap:.1e}, which is within tol."
                return Grade(Outcome.PASS, summary)
        return None

    def _certify_answer(self, optimum: Optimum, answer: Answer, scale: Any) -> Certificate | None:
        """Return the answer's certificate if it is feasible and its gap is within tol."""
        # A gap of tol determines the variables to about √tol, which is half the digits.
        checker = AnswerChecker(optimum, answer.limit_digits(math.ceil(self._required_digits / 2)), scale)
        w, b = (checker.fields[name].values.astype(float) if name in checker.fields else None for name in ("w", "b"))
        beta = None if checker.coef is None else checker.coef.values.astype(float)
        if not checker.problem.intercept and b is not None and b.any():
            return None
        with np.errstate(all="ignore"):
            certificate = certify(checker.problem, beta=beta, w=w, b=b)
        # The bounds hold for the answer after feasibility is restored, so the residuals must be small too.
        max_residual = max(value for name, value in certificate.kkt.items() if name != "stationary_w")
        is_stationary = certificate.kkt["stationary_w"] <= math.sqrt(self._tol)
        if not (certificate.gap <= self._tol and max_residual <= 10 * self._tol and is_stationary):
            return None
        # The certificate reads neither ρ nor ε, and sees α and α* only through their difference.
        w_error = math.sqrt(2 * max(certificate.primal - certificate.dual, 0))
        intercept_error = w_error * float(optimum.arithmetic.gram.row_norms.max())
        if any(checker.compare_rho_or_epsilon(intercept_error)) or any(checker.check_tube_multipliers()):
            return None
        return certificate

    def _diagnose_failure(self, answer: Answer) -> Grade:
        mistakes = _generate_mistakes(self._problem, answer)
        mistake = next((each.description for each in mistakes if self._explains_answer(each, answer)), None)
        notes: tuple[str, ...] = ()
        if self._optimum is None:
            faults = ["this problem has no optimum"]
            notes = (self._solution.message,)
        else:
            faults = _list_faults(self._optimum, answer)
            if mistake is None and (digits := _count_leading_digits(self._optimum, answer)):
                notes = (
                    f"It is close: about {digits} digits are right. Integers and fractions must be exact. A decimal "
                    "must be the optimum rounded, so write fewer digits, or solve more tightly.",
                )
        return Grade(Outcome.FAIL, mistake or f"{faults[0]}.", tuple(faults), mistake, notes=notes)

    def _explains_answer(self, mistake: CommonMistake, answer: Answer) -> bool:
        C = self._problem.C if mistake.C is None else mistake.C
        if C not in self._optima_by_C:
            self._optima_by_C[C] = compute_optimum(
                solve_tightly(self._problem.with_C(C), _ALTERNATIVE_PROBLEM_TIME_LIMIT)
            )
        optimum = self._optima_by_C[C]
        if optimum is None:
            return False
        if self._optimum and not mistake.factors and np.array_equal(optimum.outputs, self._optimum.outputs):
            return False  # both problems have the same optimum, so solving the other one is not the mistake
        return self._grade_if_correct(optimum, answer.multiply(mistake.factors)) is not None


def format_grade_table(grades: Sequence[tuple[str, Grade]]) -> str:
    """Format (file, grade) pairs as a text table below a count of the outcomes."""
    counts = Counter(grade.outcome for _, grade in grades)
    totals = ", ".join(f"{counts[outcome]} {outcome}" for outcome in Outcome)
    rows = [[str(grade.outcome), file, " ".join([grade.summary, *grade.unchecked_notes])] for file, grade in grades]
    return format_as_text([f"Of {len(grades)} answers: {totals}.", Table("", ["result", "file", "why"], rows, 3)])


def format_grade_csv(grades: Sequence[tuple[str, Grade]]) -> str:
    """Format (file, grade) pairs as CSV, with every fault."""
    return format_as_csv(
        [
            {
                "file": file,
                "result": str(grade.outcome),
                "digits": grade.digits,
                "why": grade.summary,
                "faults": "; ".join(grade.faults),
                "notes": " ".join(grade.notes + grade.unchecked_notes),
            }
            for file, grade in grades
        ]
    )


def _list_faults(optimum: Optimum, answer: Answer) -> list[str]:
    """List the violations and differences that rounding cannot explain, or else the violations of the exact digits."""
    scale = optimum.divisor
    checker = AnswerChecker(optimum, answer, scale)
    violations = list(checker.find_violations())
    faults = [*violations, *checker.find_differences()]
    if not violations:
        faults += AnswerChecker(optimum, answer.to_exact(), scale).find_violations()
    return faults or ["it has too few digits, or the optimum is not known accurately enough to confirm them"]


def _count_leading_digits(optimum: Optimum, answer: Answer) -> int:
    """Return the most digits, two or more, at which the answer would pass. Zero if there are none."""
    for digits in range(MAX_SIGNIFICANT_DIGITS, 1, -1):
        rounded = answer.limit_digits(digits, include_exact=True)
        if any(AnswerChecker(optimum, rounded, scale).is_optimal for scale in _generate_scales(optimum, answer)):
            return digits
    return 0


def _generate_scales(optimum: Optimum, answer: Answer) -> Iterator[Any]:
    """Yield the divisors to try: a nu-svc model may be divided by any optimal ρ, or not divided."""
    yield optimum.divisor
    if optimum.divisor == 1:
        return
    yield 1
    (first_low, first_high), (second_low, second_high) = optimum.intervals
    implied_rhos = [answer.fields["rho"].values[0]] if "rho" in answer.fields else []
    if "w" in answer.fields and optimum.w is not None and (projection := optimum.w @ answer.fields["w"].values) > 0:
        implied_rhos.append(optimum.squared_norm / projection)
    for rho in implied_rhos:
        clipped = min(max(rho, (second_low - first_high) / 2), (second_high - first_low) / 2)
        if clipped > 0:
            yield clipped


def _generate_mistakes(problem: Problem, answer: Answer) -> Iterator[CommonMistake]:
    """Yield the simplest explanations first, and none that would leave this answer unchanged."""
    model_signs = list(_generate_model_sign_mistakes(problem))
    multiplier_signs = list(_generate_multiplier_sign_mistakes(problem, answer))
    combinations = [
        CommonMistake(f"{first.description} {second.description}", first.factors | second.factors)
        for first, second in product(multiplier_signs, model_signs)
    ]
    other_problems = _generate_problem_mistakes(problem) if problem.rows <= _MAX_ALTERNATIVE_PROBLEM_ROWS else ()
    for mistake in (
        *model_signs,
        *multiplier_signs,
        *other_problems,
        *_generate_scale_mistakes(problem),
        *combinations,
    ):
        if mistake.C is not None or mistake.factors.keys() & answer.fields.keys():
            yield mistake


def _generate_model_sign_mistakes(problem: Problem) -> Iterator[CommonMistake]:
    yield CommonMistake("b has the wrong sign: the model is f(x) = w·x + b, not w·x − b.", {"b": -1})
    if problem.classes is not None:
        negative, positive = problem.classes.tolist()
        description = f"The labels are swapped: y is −1 for the class {negative!r} and +1 for {positive!r}."
        yield CommonMistake(description, {"w": -1, "b": -1, "beta": -1})


def _generate_multiplier_sign_mistakes(problem: Problem, answer: Answer) -> Iterator[CommonMistake]:
    if problem.classes is not None:
        y = np.where(problem.y > 0, 1, -1).astype(object)
        yield CommonMistake("These are α y, not α: leave out the signs.", {"alpha": y})
        yield CommonMistake("These are α y with the labels swapped, not α: leave out the signs.", {"alpha": -y})
        yield CommonMistake("These are α, but β stands for α y: name the column alpha.", {"beta": y})
    if "alpha*" not in answer.fields:
        yield CommonMistake("The multipliers have the opposite signs.", {"alpha": -1, "beta": -1})


def _generate_problem_mistakes(problem: Problem) -> Iterator[CommonMistake]:
    C = problem.C
    if not problem.kind.has_C:
        return
    if problem.classes is not None and not problem.is_hard:
        yield CommonMistake(f"This is the answer for the hard margin, but here C = {C:g}.", {}, math.inf)
    if C != 1:
        actual = "the margin is hard" if problem.is_hard else f"C = {C:g}"
        yield CommonMistake(f"C is forgotten: this is the answer for C = 1, but here {actual}.", {}, 1.0)
    if not problem.is_hard:  # without its ½, either objective is a multiple of the usual one for another C
        primal_description = "A ½ is forgotten: this minimises ‖w‖² in place of ½‖w‖²."
        dual_description = "A ½ is forgotten: this maximises the dual without the ½ before its double sum."
        yield CommonMistake(primal_description, _scale_multipliers(_HALF), C / 2)
        yield CommonMistake(dual_description, _scale_multipliers(2), 2 * C)
        yield CommonMistake(dual_description, _scale_multipliers(2, "w", "b"), 2 * C)


def _generate_scale_mistakes(problem: Problem) -> Iterator[CommonMistake]:
    subjects = {"the multipliers": (), "the numbers": ("w", "b"), "the multipliers and w": ("w",)}
    for factor, relation in ((_HALF, "twice"), (2, "half of")):
        for subject, other_fields in subjects.items():
            description = f"A ½ is forgotten or misplaced: {subject} are {relation} the optimum's."
            yield CommonMistake(description, _scale_multipliers(factor, *other_fields))
    if problem.kind.has_C and not problem.is_hard and problem.C != 1:
        factors = _scale_multipliers(Fraction(str(problem.C)))
        yield CommonMistake("C is forgotten: these are the multipliers divided by C.", factors)
    if not problem.kind.has_C:
        total_weight = Fraction(problem.costs.sum())
        nu = Fraction(str(problem.kind.parameters.get("nu", 1)))
        for total, correction in (("ν", total_weight), ("1", total_weight * nu)):
            description = f"These multipliers add up to {total}, but here they add up to ν n, as in LIBSVM."
            yield CommonMistake(description, _scale_multipliers(correction))


def _scale_multipliers(factor: Any, *other_fields: str) -> dict[str, Any]:
    """Return the factors that scale the multipliers, in any of their forms, and `other_fields`."""
    return dict.fromkeys((*MULTIPLIER_FIELDS, *other_fields), factor)
