"""Contributions, counterfactuals and intervention policies."""
