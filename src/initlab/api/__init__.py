"""The Python API. It uses the same code as the commands."""

from initlab.api.comparison import analyze, compare
from initlab.api.initialization import initialize, standardize
from initlab.api.stored_studies import extend_study

__all__ = ["analyze", "compare", "extend_study", "initialize", "standardize"]
