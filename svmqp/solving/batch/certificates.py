"""The certificates of a batch, which are read from its result vectors."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import overload

import numpy as np

from svmqp.certificate import kkt
from svmqp.certificate.enclosure import bound_w_distance, build_enclosure
from svmqp.certificate.result import Certificate, build_certificate
from svmqp.problems.kinds import Kind
from svmqp.solving.batch import layout
from svmqp.utils.arrays import Floats


def get_group_intercepts(kind: Kind, results: Floats) -> Floats:
    """Return the columns of `results` that hold each group's intercept."""
    return results[:, layout.INTERCEPTS : layout.INTERCEPTS + len(kind.totals(1.0))]


@dataclass(frozen=True, eq=False)
class LazyCertificates(Sequence[Certificate]):
    """The certificates of one variant. Each is built from its result vector when it is accessed."""

    kind: Kind
    has_intercept: bool
    assumptions: tuple[str, ...]
    results: Floats
    replacements: Mapping[int, Certificate]

    def __len__(self) -> int:
        return len(self.results)

    def __iter__(self) -> Iterator[Certificate]:
        return map(self._build_certificate, range(len(self)))

    @overload
    def __getitem__(self, index: int) -> Certificate: ...
    @overload
    def __getitem__(self, index: slice) -> list[Certificate]: ...
    def __getitem__(self, index: int | slice) -> Certificate | list[Certificate]:
        if isinstance(index, slice):
            return [self._build_certificate(each) for each in range(len(self))[index]]
        return self._build_certificate(range(len(self))[index])

    def compute_max_residuals(self) -> dict[str, float]:
        """Return the maximum of each KKT residual over all subproblems."""
        results = np.delete(self.results, list(self.replacements), axis=0) if self.replacements else self.results
        maxima = results[:, layout.KKT :].max(axis=0, initial=0)
        residuals = kkt.name_residuals(maxima, self.kind.conditions, False, self.has_intercept)
        for certificate in self.replacements.values():
            residuals = {name: max(value, certificate.kkt[name]) for name, value in residuals.items()}
        return residuals

    @cached_property
    def _intercepts(self) -> Floats:
        return get_group_intercepts(self.kind, self.results)

    def _build_certificate(self, index: int) -> Certificate:
        if index in self.replacements:
            return self.replacements[index]
        result = self.results[index]
        values = result.tolist()
        primal = values[layout.PRIMAL]
        dual = values[layout.DUAL]
        intercepts = self._intercepts[index]
        intercept_bounds = result[layout.INTERCEPT_BOUNDS : layout.KKT].reshape(2, 2)[: len(intercepts)]
        divisor = self.kind.read(intercepts).divisor
        return build_certificate(
            self.kind,
            False,
            self.has_intercept,
            self.assumptions,
            primal=primal,
            dual=dual,
            rounding=values[layout.ROUNDING],
            w_norm=math.sqrt(values[layout.SQUARED_W_NORM]),
            b_interval=(values[layout.B_LOW], values[layout.B_HIGH]),
            divisor=divisor,
            enclosure=build_enclosure(self.kind, intercepts, intercept_bounds, bound_w_distance(primal, dual), divisor),
            residuals=result[layout.KKT :],
        )
