"""Errors, atomic file writing, parallelism and numerical helpers."""
