"""The contract suite: the promises of unibus as cases that run against any backend."""

from unibus.testing.contract.checks import Broken
from unibus.testing.contract.promises import cases
from unibus.testing.contract.registry import PROMISES, Case
from unibus.testing.contract.runner import Result, Verdict, verify

__all__ = ["PROMISES", "Broken", "Case", "Result", "Verdict", "cases", "verify"]
