"""Prints what `make test-quick` installs: the package's dependencies but for torch, and the tests' own."""

import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
requirements = [*project["dependencies"], *extras["dicom"], *extras["heic"], "httpx2", "hypothesis", "pandas", "pytest"]
print(*(name for name in requirements if not name.startswith(("torch", "timm"))), sep="\n")
