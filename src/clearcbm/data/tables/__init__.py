"""Reading a table file or a DataFrame into a `Dataset`."""
