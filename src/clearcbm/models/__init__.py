"""The stages of a model, as frozen NumPy records."""
