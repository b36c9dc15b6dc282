"""The ops of classical machine learning, on numbers."""

from . import features, predictors, trees  # noqa: F401  # each fills IMPORTERS
