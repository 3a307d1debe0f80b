"""Training and calibration pipelines."""
