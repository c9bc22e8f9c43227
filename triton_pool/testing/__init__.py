"""Test any pooling function against an oracle: a plain implementation that is known to be correct."""

from triton_pool.testing.api import assert_matches, check, replay
from triton_pool.testing.cases import sample
from triton_pool.testing.execution import OracleError
from triton_pool.testing.report import Report

__all__ = ["OracleError", "Report", "assert_matches", "check", "replay", "sample"]
