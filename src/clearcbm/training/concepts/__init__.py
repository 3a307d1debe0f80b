"""Concept predictor trainers."""
