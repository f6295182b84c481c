"""The data, the primal, the Lagrangian and the dual: each in general, and with the problem's own numbers."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from svmqp.kernels.functions import describe_kernel
from svmqp.report.document import Block, Heading, MathText
from svmqp.teaching.arithmetic import Arithmetic, Numbers, as_fractions
from svmqp.teaching.explain.notation import (
    MAX_WRITTEN_FEATURES,
    EquationLine,
    Notation,
    Scalar,
    add_subscript,
    as_formula,
    build_equations,
    join_sentences,
)
from svmqp.utils.arrays import Indices, to_dense
from svmqp.utils.tables import Table

_MAX_EXPANDED_ROWS = 8
"""With more rows, the dual's double sum is not multiplied out."""
_MAX_KERNEL_COLUMNS = 10


class GeneralForm(NamedTuple):
    """A kind's problems in a textbook's notation, without the condition that comes from b."""

    primal_terms: str
    """What the primal objective adds to ½‖w‖²."""
    primal_constraints: str
    multiplier_terms: tuple[str, ...]
    """What the Lagrangian adds to the primal objective."""
    stationarity: tuple[tuple[str, str], ...]
    """Each primal variable other than w and b, with the condition that its derivative gives."""
    dual_objective: str
    dual_constraints: str


_PAIRS = "½ Σ Σ αᵢ αⱼ yᵢ yⱼ Kᵢⱼ"
_FIT = "Σ yᵢ βᵢ − ½ Σ Σ βᵢ βⱼ Kᵢⱼ"
_TUBE = "yᵢ − ε − ξᵢ ≤ f(xᵢ) ≤ yᵢ + ε + ξᵢ* and ξᵢ, ξᵢ* ≥ 0"
_TUBE_TERMS = ("− Σ αᵢ (f(xᵢ) − yᵢ + ε + ξᵢ)", "− Σ αᵢ* (yᵢ − f(xᵢ) + ε + ξᵢ*)", "− Σ (μᵢ ξᵢ + μᵢ* ξᵢ*)")
_TUBE_SLACKS = (("ξᵢ", "αᵢ + μᵢ = C"), ("ξᵢ*", "αᵢ* + μᵢ* = C"))
_TUBE_BOX = "βᵢ = αᵢ − αᵢ* and 0 ≤ αᵢ, αᵢ* ≤ C"
_GENERAL_FORMS = {
    "hard": GeneralForm("", "yᵢ f(xᵢ) ≥ 1", ("− Σ αᵢ (yᵢ f(xᵢ) − 1)",), (), f"Σ αᵢ − {_PAIRS}", "αᵢ ≥ 0"),
    "svc": GeneralForm(
        " + C Σ ξᵢ",
        "yᵢ f(xᵢ) ≥ 1 − ξᵢ and ξᵢ ≥ 0",
        ("− Σ αᵢ (yᵢ f(xᵢ) − 1 + ξᵢ)", "− Σ μᵢ ξᵢ"),
        (("ξᵢ", "αᵢ + μᵢ = C"),),
        f"Σ αᵢ − {_PAIRS}",
        "0 ≤ αᵢ ≤ C",
    ),
    "squared-svc": GeneralForm(
        " + C Σ ξᵢ²",
        "yᵢ f(xᵢ) ≥ 1 − ξᵢ",
        ("− Σ αᵢ (yᵢ f(xᵢ) − 1 + ξᵢ)",),
        (("ξᵢ", "ξᵢ = αᵢ / (2 C)"),),
        f"Σ αᵢ − {_PAIRS} − Σ αᵢ² / (4 C)",
        "αᵢ ≥ 0",
    ),
    "nu-svc": GeneralForm(
        " − ν n ρ + Σ ξᵢ",
        "yᵢ f(xᵢ) ≥ ρ − ξᵢ and ξᵢ ≥ 0",
        ("− Σ αᵢ (yᵢ f(xᵢ) − ρ + ξᵢ)", "− Σ μᵢ ξᵢ"),
        (("ρ", "Σ αᵢ = ν n"), ("ξᵢ", "αᵢ + μᵢ = 1")),
        f"−{_PAIRS}",
        "0 ≤ αᵢ ≤ 1 and Σ αᵢ = ν n",
    ),
    "svr": GeneralForm(" + C Σ (ξᵢ + ξᵢ*)", _TUBE, _TUBE_TERMS, _TUBE_SLACKS, f"{_FIT} − ε Σ (αᵢ + αᵢ*)", _TUBE_BOX),
    "nu-svr": GeneralForm(
        " + C ν n ε + C Σ (ξᵢ + ξᵢ*)",
        _TUBE,
        _TUBE_TERMS,
        (("ε", "Σ (αᵢ + αᵢ*) = C ν n"), *_TUBE_SLACKS),
        _FIT,
        f"{_TUBE_BOX} and Σ (αᵢ + αᵢ*) = C ν n",
    ),
    "one-class": GeneralForm(
        " + ν n b + Σ ξᵢ",
        "f(xᵢ) ≥ −ξᵢ and ξᵢ ≥ 0",
        ("− Σ αᵢ (f(xᵢ) + ξᵢ)", "− Σ μᵢ ξᵢ"),
        (("b", "Σ αᵢ = ν n"), ("ξᵢ", "αᵢ + μᵢ = 1")),
        "−½ Σ Σ αᵢ αⱼ Kᵢⱼ",
        "0 ≤ αᵢ ≤ 1 and Σ αᵢ = ν n",
    ),
}
_STANDARD_FORM = GeneralForm(
    " + Σ total · b + Σ loss(tᵢ − f(xᵢ))",
    "loss(r) = the maximum of β r − ½ d β² for lo ≤ β ≤ hi",
    ("+ Σ total · b", "− Σ βᵢ (f(xᵢ) − tᵢ)", "− ½ Σ dᵢ βᵢ²"),
    (("b", "Σ βᵢ = total"),),
    "Σ tᵢ βᵢ − ½ Σ Σ βᵢ βⱼ Kᵢⱼ − ½ Σ dᵢ βᵢ²",
    "lo ≤ βᵢ ≤ hi",
)
"""For the kinds of `_STANDARD_FORM_SYMBOLS`, and for a user's own."""
_STANDARD_FORM_SYMBOLS = {
    "squared-svr": (
        "Here each row has two variables: $β = αᵢ ≥ 0$ with $t = yᵢ − ε$, and $β = −αᵢ* ≤ 0$ with $t = yᵢ + ε$. Both "
        "have $d = 1 / (2 C)$, and the total is $0$."
    ),
    "quantile": "Here $tᵢ = yᵢ$, $lo = (τ − 1) C$, $hi = τ C$ and $d = 0$, and the total is $0$.",
    "huber": "Here $tᵢ = yᵢ$, $lo = −δ C$, $hi = δ C$ and $d = 1 / C$, and the total is $0$.",
}


class Derivation:
    """From the primal to the dual. `rows` are those to write out; unless they are all, no objective has numbers."""

    def __init__(self, arithmetic: Arithmetic, notation: Notation, rows: Indices) -> None:
        problem = arithmetic.problem
        form = arithmetic.form
        self._arithmetic = arithmetic
        self._notation = notation
        self._problem = problem
        self._form = form
        self._rows = rows
        self._variables = np.flatnonzero(np.isin(form.rows, rows) & (form.lo < form.hi)).tolist()
        self._signs = notation.signs.tolist()
        self._has_all_rows = len(rows) == problem.rows
        self._general = _GENERAL_FORMS.get("hard" if problem.is_hard else problem.kind.name, _STANDARD_FORM)
        self._has_slacks = self._general is not _STANDARD_FORM and not problem.is_hard
        """Whether the Lagrangian has slack variables. That of the standard form has the loss's conjugate instead."""
        self._w_symbols = [add_subscript("w", j) for j in range(problem.features)] if notation.has_explicit_w else []

    def build_blocks(self) -> Iterator[Block]:
        """Yield the sections on the data, the primal, the Lagrangian and the dual."""
        yield from self._describe_data()
        yield from self._describe_primal()
        yield from self._describe_lagrangian()
        yield from self._describe_dual()

    def _describe_data(self) -> Iterator[Block]:
        problem = self._problem
        notation = self._notation
        rows = self._rows
        signs = ""
        if problem.classes is not None:
            signs = " y is −1 for the class {!r} and +1 for the class {!r}.".format(*problem.classes.tolist())
        yield f"{problem}.{signs} Rows count from 1."
        if not self._has_all_rows:
            yield f"Only {len(rows)} of the {problem.rows:,} rows are written out here. The answer lists more."
        columns = {}
        if problem.features <= MAX_WRITTEN_FEATURES and not problem.kernel.is_precomputed:
            X = to_dense(problem.X[rows])
            columns["x"] = [notation.format_vector(x) for x in as_fractions(X)]
        if problem.classes is not None:
            columns["y"] = [f"{y:+g}" for y in problem.y[rows]]
        elif problem.kind.task == "regression":
            columns["y"] = list(map(notation.format_number, as_fractions(problem.y[rows])))
        if (problem.weights != 1).any():
            columns["weight"] = list(map(notation.format_number, as_fractions(problem.weights[rows])))
        if columns:
            header = ["row", *(name if name == "weight" else as_formula(name) for name in columns)]
            cells = [
                [str(row + 1), *map(as_formula, values)] for row, *values in zip(rows, *columns.values(), strict=True)
            ]
            yield Table("", header, cells, 2 if "x" in columns else 1, "data")

    def _describe_primal(self) -> Iterator[Block]:
        problem = self._problem
        general = self._general
        model = "w·x" if problem.is_linear else "w·φ(x)"
        yield Heading("The primal")
        has_huber_loss = (problem.form.ridge > 0)[np.isfinite(problem.form.hi - problem.form.lo)].any()
        yield join_sentences(
            f"The model is $f(x) = {model} + b$." if problem.intercept else f"The model is $f(x) = {model}$.",
            ""
            if problem.is_hard or has_huber_loss
            else "The slack $ξᵢ$ is the amount by which row $i$ violates its margin.",
            "There are $n$ rows." if "ν n" in general.primal_terms else "",
            "Each row's cost is multiplied by its weight." if (problem.weights != 1).any() else "",
        )
        lines = [("minimise", [f"½‖w‖²{general.primal_terms}"]), ("subject to", [general.primal_constraints])]
        yield build_equations("primal-in-general", "In general", lines)
        if general is _STANDARD_FORM:
            default = "The kind gives each variable its target $t$, its bounds $lo$ and $hi$ and its ridge $d$."
            yield MathText(_STANDARD_FORM_SYMBOLS.get(problem.kind.name, default))
        if not has_huber_loss:
            yield build_equations("primal", "With these numbers", self._build_primal_lines())

    def _build_primal_lines(self) -> Iterator[EquationLine]:
        form = self._form
        notation = self._notation
        slack_costs: dict[str, Scalar] = {}
        constraints = []
        for k in self._variables:
            row = k // form.width
            for side, cost in ((1, form.hi[k]), (-1, -form.lo[k])):
                if cost <= 0:
                    continue
                # The constraint is side · (f − t) ≥ −ξ.
                slack = add_subscript("ξ", row)
                if side < 0 and self._problem.kind.task == "regression":
                    slack += "*"
                if cost < math.inf:
                    slack_costs[slack] = cost
                elif form.ridge[k]:
                    slack_costs[f"{slack}²"] = 1 / form.ridge[k] / 2
                left = notation.format_sum(self._expand_model(k, side))
                right = notation.format_sum({"": side * form.targets[k], slack: 0 if self._problem.is_hard else -1})
                constraints.append((f"row {row + 1}", [f"{left} ≥ {right}"]))
        if self._has_all_rows:
            yield "minimise", notation.format_terms(self._build_regularizer() | slack_costs)
        has_linear_slack = any(not slack.endswith("²") for slack in slack_costs)
        yield "subject to", ["ξ ≥ 0, and for each row:" if has_linear_slack else "for each row:"]
        yield from constraints

    def _describe_lagrangian(self) -> Iterator[Block]:
        problem = self._problem
        notation = self._notation
        general = self._general
        yield Heading("The Lagrangian")
        if general is _STANDARD_FORM:
            objective = "½‖w‖²"
            yield MathText("Each loss is a maximum over its $β$. With $β$ held fixed, the objective is the Lagrangian.")
        else:
            objective = f"½‖w‖²{general.primal_terms}"
            yield join_sentences(
                "Each row's constraint gets a multiplier $αᵢ ≥ 0$.",
                "The other side of the tube gets $αᵢ* ≥ 0$, and $βᵢ = αᵢ − αᵢ*$." if self._form.width == 2 else "",
                "Each constraint $ξᵢ ≥ 0$ gets $μᵢ ≥ 0$." if "μ" in general.multiplier_terms[-1] else "",
                "The Lagrangian is the objective, minus each multiplier times the surplus of its constraint.",
            )
        yield build_equations(
            "lagrangian-in-general", "In general", [("", [f"L = {objective}", *general.multiplier_terms])]
        )
        if self._has_all_rows:
            yield build_equations("lagrangian", "With these numbers", [("", self._expand_lagrangian())])

        yield MathText(
            "The dual objective is the minimum of $L$ over the primal variables, so their derivatives must be zero."
        )
        coefficient = "βᵢ" if general is _STANDARD_FORM else notation.coefficient
        conditions = {"w": f"w = Σ {coefficient} {notation.format_feature_vector()}", **dict(general.stationarity)}
        if problem.form.is_balanced and "b" not in conditions:
            conditions = {"w": conditions.pop("w"), "b": f"Σ {coefficient} = 0", **conditions}
        elif not problem.intercept:
            conditions.pop("b", None)
        lines = [_build_stationarity_line(symbol, [condition]) for symbol, condition in conditions.items()]
        yield build_equations("stationarity-in-general", "In general", lines)
        if self._has_all_rows:
            yield build_equations("stationarity", "With these numbers", self._build_stationarity_lines())

    def _expand_lagrangian(self) -> list[str]:
        """Return the terms of the Lagrangian with the problem's numbers."""
        form = self._form
        notation = self._notation
        objective = self._build_regularizer()
        multiplier_terms: list[tuple[str, Scalar]] = []
        slack_terms: list[tuple[str, Scalar]] = []
        for k in self._variables:
            multiplier = notation.format_variable(k)
            slack = notation.format_variable(k, "ξ")
            surplus = self._expand_model(k, self._signs[k]) | {"": -self._signs[k] * form.targets[k]}
            if not self._has_slacks:
                slack_terms.append((f"{multiplier}²", -form.ridge[k] / 2))
            elif form.ridge[k]:
                surplus[slack] = 1
                objective[f"{slack}²"] = 1 / form.ridge[k] / 2
            else:
                surplus[slack] = 1
                objective[slack] = form.hi[k] - form.lo[k]
                slack_terms.append((f"{notation.format_variable(k, 'μ')} {slack}", -1))
            multiplier_terms.append((f"{multiplier} ({notation.format_sum(surplus)})", -1))
        return ["L =", *notation.format_terms([*objective.items(), *multiplier_terms, *slack_terms])]

    def _build_stationarity_lines(self) -> Iterator[EquationLine]:
        form = self._form
        notation = self._notation
        for symbol, terms in self._express_w().items():
            yield _build_stationarity_line(symbol, [f"{symbol} =", *terms])
        for symbol, pieces in self._build_equality_constraints().items():
            yield _build_stationarity_line(symbol, pieces)
        if not self._has_slacks:
            return
        conditions = {}
        has_equal_costs = len({(form.hi[k] - form.lo[k], form.ridge[k]) for k in self._variables}) == 1
        for k in self._variables:
            if has_equal_costs:  # one line serves every row
                alpha, mu, slack = (f"{letter}ᵢ" + "*" * (k % form.width) for letter in "αμξ")
            else:
                alpha, mu, slack = (notation.format_variable(k, letter) for letter in "αμξ")
            if form.ridge[k]:
                conditions[slack] = f"{slack} = {notation.format_sum({alpha: form.ridge[k]})}"
            else:
                conditions[slack] = f"{alpha} + {mu} = {notation.format_number(form.hi[k] - form.lo[k])}"
        for slack, condition in conditions.items():
            yield _build_stationarity_line(slack, [condition])

    def _describe_dual(self) -> Iterator[Block]:
        problem = self._problem
        notation = self._notation
        general = self._general
        has_mu = self._has_slacks and not self._form.ridge.any()
        yield Heading("The dual")
        yield join_sentences(
            "Substitute these conditions into $L$. The terms with $w$ add up to $−½‖w‖²$, in which $w$ is now a sum",
            "over the multipliers.",
            "The terms with $ξ$ cancel, and $μᵢ ≥ 0$ becomes an upper bound on $αᵢ$." if has_mu else "",
        )
        if self._has_all_rows:
            yield build_equations("substitution", "With these numbers", [("", self._substitute_conditions())])
        entry = "xᵢ·xⱼ" if problem.is_linear else "φ(xᵢ)·φ(xⱼ)"
        yield MathText(f"When $‖w‖²$ is multiplied out, the rows appear only in the kernel matrix, $Kᵢⱼ = {entry}$.")
        if not problem.is_linear:
            yield f"The kernel here is {describe_kernel(problem.kernel)}."
        yield from self._build_kernel_tables()
        constraints = general.dual_constraints
        if problem.form.is_balanced:
            constraints += f" and Σ {notation.coefficient} = 0"
        lines = [("maximise", [general.dual_objective]), ("subject to", [constraints])]
        yield build_equations("dual-in-general", "In general", lines)
        if self._has_all_rows:
            yield build_equations("dual", "With these numbers", self._build_dual_lines())

    def _substitute_conditions(self) -> list[str]:
        """Return the terms of the Lagrangian at its minimum over the primal variables."""
        separable_terms = self._build_separable_dual_terms()
        pieces = ["L =", *self._notation.format_terms(separable_terms)] if any(separable_terms.values()) else ["L ="]
        opening, closing = ("(", ")²") if self._w_symbols else ("‖", "‖²")
        for terms in self._express_w().values():
            square = [f"− ½ {opening}{terms[0]}", *terms[1:]]
            square[-1] += closing
            pieces += [" ".join(square)] if len(terms) <= _MAX_EXPANDED_ROWS else square
        return pieces

    def _build_dual_lines(self) -> Iterator[EquationLine]:
        form = self._form
        notation = self._notation
        signs = self._signs
        objective = defaultdict(int, self._build_separable_dual_terms())
        rows = np.unique(np.array(self._variables) // form.width)
        if len(rows) > _MAX_EXPANDED_ROWS:
            objective[notation.double_sum] = -1
        else:
            K = self._compute_kernel_matrix(rows)
            # A row with several variables is written with β, their signed sum.
            row_signs = [signs[row] if form.width == 1 else 1 for row in rows]
            symbols = [notation.format_variable(row) if form.width == 1 else add_subscript("β", row) for row in rows]
            for i, j in zip(*np.triu_indices(len(rows)), strict=True):
                if i == j:
                    objective[f"{symbols[i]}²"] -= K[i, i] / 2
                else:
                    objective[f"{symbols[i]} {symbols[j]}"] -= row_signs[i] * row_signs[j] * K[i, j]
        yield "maximise", notation.format_terms(objective)

        boxes = defaultdict(list)
        for k in self._variables:
            boxes[tuple(sorted([signs[k] * form.lo[k], signs[k] * form.hi[k]]))].append(notation.format_variable(k))
        for index, ((low, high), symbols) in enumerate(boxes.items()):
            pieces = [f"{symbol}," for symbol in symbols[:-1]] + symbols[-1:]
            if high == math.inf:
                pieces = [*pieces, f"≥ {notation.format_number(low)}"]
            else:
                pieces = [f"{notation.format_number(low)} ≤", *pieces, f"≤ {notation.format_number(high)}"]
            yield "and" if index else "subject to", pieces
        for pieces in self._build_equality_constraints().values():
            yield "and", pieces

    def _build_regularizer(self) -> dict[str, Scalar]:
        """Return the terms of the primal objective that have no slack: ½‖w‖² and Σ total · b."""
        squares = [f"{symbol}²" for symbol in self._w_symbols]
        norm = "½‖w‖²"
        if squares:
            norm = f"½ ({' + '.join(squares)})" if len(squares) > 1 else f"½ {squares[0]}"
        return {norm: 1} | self._notation.sum_intercepts(self._form.totals)

    def _expand_model(self, variable: int, sign: int) -> dict[str, Scalar]:
        """Return the terms of sign · f(x) for the row and the intercept of a variable."""
        row = variable // self._form.width
        if self._w_symbols:
            terms = dict(zip(self._w_symbols, to_dense(self._arithmetic.X[[row]])[0], strict=True))
        else:
            terms = {f"w·{self._notation.format_feature_vector(row)}": 1}
        terms |= self._notation.intercepts[self._form.groups[variable]]
        return {symbol: sign * value for symbol, value in terms.items()}

    def _express_w(self) -> dict[str, list[str]]:
        """Return w, or each of its entries, as a sum over the multipliers."""
        notation = self._notation
        signs = self._signs
        width = self._form.width
        if not self._w_symbols:
            terms = [
                (f"{notation.format_variable(k)} {notation.format_feature_vector(k // width)}", signs[k])
                for k in self._variables
            ]
            return {"w": notation.format_terms(terms)}
        X = to_dense(self._arithmetic.X)
        return {
            symbol: notation.format_terms(
                (notation.format_variable(k), signs[k] * X[k // width, j]) for k in self._variables
            )
            for j, symbol in enumerate(self._w_symbols)
        }

    def _build_equality_constraints(self) -> dict[str, list[str]]:
        """Return the equation that comes from each unknown in an intercept, such as b or ρ."""
        notation = self._notation
        form = self._form
        equations = {}
        for symbol, total in notation.sum_intercepts(form.totals).items():
            sign = -1 if total < 0 else 1
            terms = [
                (
                    notation.format_variable(k),
                    sign * self._signs[k] * notation.intercepts[form.groups[k]].get(symbol, 0),
                )
                for k in self._variables
            ]
            equations[symbol] = [*notation.format_terms(terms), f"= {notation.format_number(sign * total)}"]
        return equations

    def _build_separable_dual_terms(self) -> dict[str, Scalar]:
        """Return the terms of t·β − ½ Σ d β²."""
        form = self._form
        symbols = {k: self._notation.format_variable(k) for k in self._variables}
        linear = {symbol: self._signs[k] * form.targets[k] for k, symbol in symbols.items()}
        return linear | {f"{symbol}²": -form.ridge[k] / 2 for k, symbol in symbols.items() if form.ridge[k]}

    def _compute_kernel_matrix(self, rows: Indices) -> Numbers:
        """Return K[rows, rows]. A rounded entry below 1e-8 of the largest lacks six correct digits, and becomes 0."""
        if self._arithmetic.is_exact:
            return self._arithmetic.compute_kernel_block(rows)
        K = self._arithmetic.gram.block(rows)
        return np.where(np.abs(K) > 1e-8 * np.abs(K).max(), K, 0.0)

    def _build_kernel_tables(self) -> Iterator[Table]:
        """Yield the kernel matrix, split by columns so that each table fits a page."""
        rows = self._rows
        entries = [list(map(self._notation.format_number, line)) for line in self._compute_kernel_matrix(rows)]
        has_long_entries = any(len(entry) >= 8 for line in entries for entry in line)
        column_count = _MAX_KERNEL_COLUMNS - 3 if has_long_entries else _MAX_KERNEL_COLUMNS
        title = "The kernel matrix $K$" if self._has_all_rows else "The kernel matrix $K$, for the rows that are shown"
        for start in range(0, len(rows), column_count):
            columns = slice(start, start + column_count)
            header = ["row", *map(str, rows[columns] + 1)]
            cells = [[str(row + 1), *map(as_formula, line[columns])] for row, line in zip(rows, entries, strict=True)]
            yield Table("" if start else MathText(title), header, cells, 1, "kernel-matrix")


def _build_stationarity_line(symbol: str, condition: list[str]) -> EquationLine:
    return "", [f"∂L/∂{symbol} = 0 ⇒", *condition]
