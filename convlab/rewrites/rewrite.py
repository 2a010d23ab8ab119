"""The base class of the rewrites."""

import copy
from abc import abstractmethod
from collections.abc import Sequence
from typing import Self

from convlab.algorithm import ALL_EPILOGUE_STEPS, Algorithm, check_algorithm_support
from convlab.geometry import Problem
from convlab.rewrites.elementwise import check_elementwise_support


class Rewrite(Algorithm):
    """An algorithm that wraps `inner`, and inherits its attributes."""

    prefix: str
    epilogue_steps = ALL_EPILOGUE_STEPS  # `why_not` checks those that `inner` receives

    def __init__(self, inner: Algorithm) -> None:
        self._wrap(inner)

    def _wrap(self, inner: Algorithm) -> Self:
        self.inner = inner
        self.name = f"{self.prefix}/{inner.name}"
        self.transforms, self.deterministic = inner.transforms, inner.deterministic
        self.may_propagate_nan, self.truncates_tf32 = inner.may_propagate_nan, inner.truncates_tf32
        self.lacks_tensor_cores = inner.lacks_tensor_cores
        self.compiles, self.slow_to_launch, self.notes = inner.compiles, inner.slow_to_launch, inner.notes
        return self

    @abstractmethod
    def check_applicability(self, problem: Problem) -> str | None:
        """Why this rewrite would change nothing; None if it would."""

    @abstractmethod
    def get_inner_problem(self, problem: Problem) -> Problem:
        """The problem that `inner` runs."""

    def is_applicable(self, problem: Problem) -> bool:
        """Whether every nested rewrite changes the problem. Otherwise the registry omits this algorithm."""
        if self.check_applicability(problem):
            return False
        inner = self.inner
        return not isinstance(inner, Rewrite) or inner.is_applicable(self.get_inner_problem(problem))

    def variants(self, problem: Problem) -> Sequence[Algorithm]:
        if self.check_applicability(problem):
            return [self]
        return [copy.copy(self)._wrap(each) for each in self.inner.variants(self.get_inner_problem(problem))]

    def find_variant(self, problem: Problem, name: str) -> Algorithm | None:
        inner = self.inner.find_variant(self.get_inner_problem(problem), name.partition("/")[2])
        return inner and copy.copy(self)._wrap(inner)

    def why_not(self, problem: Problem) -> str | None:
        if reason := self.check_applicability(problem):
            return reason
        reason = check_algorithm_support(self.inner, self.get_inner_problem(problem))
        return reason or check_elementwise_support(problem)

    def estimate(self, problem: Problem) -> float | None:
        if self.check_applicability(problem):
            return None
        return self.inner.estimate(self.get_inner_problem(problem))

    def get_toolchain(self) -> str | None:
        return self.inner.get_toolchain()

    def get_leaves(self, problem: Problem) -> list[tuple[Algorithm, Problem]]:
        return self.inner.get_leaves(self.get_inner_problem(problem))

    def fuses_epilogue(self, problem: Problem) -> bool:
        inner_problem = self.get_inner_problem(problem)
        return inner_problem.has_tail and self.inner.fuses_epilogue(inner_problem)
