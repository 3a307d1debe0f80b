"""Datasets: schema, codebook, validation and splits."""
