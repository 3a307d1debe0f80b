"""An evaluation as a text summary, tables, charts and the HTML report."""
