"""Evaluation metrics, as plain data."""
