"""Text, plots and HTML pages for models, evaluations and single cases."""
