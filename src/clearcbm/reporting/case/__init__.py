"""The report on one case: its text, explanations, images and plots."""
