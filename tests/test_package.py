import ast
import inspect
import os
import re
import subprocess
import sys
from dataclasses import fields

import pytest
from support.helpers import REPOSITORY, run_python

import clearcbm as cc
from clearcbm.models.options import FitOptions

SOURCE = REPOSITORY / "src/clearcbm"
# A package may import only from itself and from earlier packages.
LAYERS = (
    "utils",
    "data",
    "encoders",
    "models",
    "calibration",
    "explain",
    "training",
    "metrics",
    "serialization",
    "reporting",
    "api",
    "experiments",
    "server",
    "cli",
)


def list_imported_modules(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def list_imported_layers(file):
    modules = list_imported_modules(file)
    return [name.split(".")[1] for name in modules if name.startswith("clearcbm.") and "__version__" not in name]


def test_imports_follow_the_layer_order():
    upward_imports = [
        (str(file.relative_to(SOURCE)), target)
        for level, layer in enumerate(LAYERS)
        for file in (SOURCE / layer).rglob("*.py")
        for target in list_imported_layers(file)
        if target not in LAYERS[: level + 1]
    ]
    assert upward_imports == []
    assert {path.stem for path in SOURCE.iterdir()} - {"__pycache__", "py"} == {*LAYERS, "__init__", "__main__"}


@pytest.mark.parametrize(
    ("code", "heavy_modules"),
    [
        ("from clearcbm.cli.main import build_parser; build_parser().format_help()", ["numpy", "torch"]),
        ("import clearcbm; str(clearcbm.load(sys.argv[1]).rules())", ["torch", "scipy", "sklearn", "PIL", "openvino"]),
        ("import clearcbm; clearcbm.PrototypeClassifier().fit([[0], [1]] * 9, [0, 1] * 9).predict([[1]])", ["torch"]),
    ],
)
def test_light_operations_import_no_heavy_library(image_model, code, heavy_modules):
    script = f"import sys; {code}; print([name for name in {heavy_modules} if name in sys.modules])"
    assert run_python(script, image_model.directory).strip() == "[]"


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_runs_the_demo_outside_the_checkout(tmp_path, backbone, origin):
    def run_interpreter(*arguments, **keywords):
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(command, check=True, cwd=tmp_path, capture_output=True, text=True, **keywords).stdout

    if origin == "wheel":
        run_interpreter("-m", "build", "--wheel", "--outdir", tmp_path, REPOSITORY)
    elif not (REPOSITORY / ".git").exists():
        pytest.skip("this is not a git checkout")
    package = next(tmp_path.glob("*.whl")) if origin == "wheel" else f"git+{REPOSITORY.as_uri()}"
    run_interpreter("-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", package)
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    assert run_interpreter("-c", "import clearcbm; print(clearcbm.__file__)", env=environment).startswith(str(tmp_path))
    assert "Top-1" in run_interpreter(tmp_path / "site/bin/clearcbm", "demo", "--backbone", backbone, env=environment)
    assert all((tmp_path / "site/clearcbm" / name).is_file() for name in ("py.typed", "server/static/index.html"))


def test_constructor_declares_every_option_with_its_default():
    keywords = inspect.signature(cc.ConceptBottleneck).parameters
    defaults = {name: keyword.default for name, keyword in keywords.items() if name not in ("features", "scheduler")}
    assert defaults == {option.name: option.default for option in fields(FitOptions)}


def list_public_functions():
    for name in sorted(set(cc.__all__) - {"InputError"}):
        public = getattr(cc, name)
        members = vars(public).items() if inspect.isclass(public) else [(name, public)]
        for member_name, member in members:
            function = getattr(member, "__func__", member)
            # scikit-learn generates the `set_*_request` methods.
            if inspect.isfunction(function) and not re.fullmatch(r"_.*|set_\w+_request", member_name):
                yield function


def list_documented_parameters(function):
    """Return the names that head an entry of the docstring's "Parameters" section, or that are in backticks."""
    docstring = inspect.getdoc(function)
    entries = re.findall(r"^\*{0,2}(\w+(?:, \w+)*)(?: : |\n {4})", docstring, re.MULTILINE)
    return {*", ".join(entries).split(", "), *re.findall(r"`(\w+)`", docstring)}


@pytest.mark.parametrize("name", sorted(set(cc.__all__) - {"InputError"}))
def test_public_name_has_an_example(name):
    assert ">>>" in getattr(cc, name).__doc__


@pytest.mark.parametrize("function", list(list_public_functions()), ids=lambda function: function.__qualname__)
def test_public_function_documents_every_parameter(function):
    documented = list_documented_parameters(function)
    if function is cc.ConceptBottleneck.stream:  # its docstring refers to that of `predict`
        documented |= list_documented_parameters(cc.ConceptBottleneck.predict)
    assert inspect.signature(function).parameters.keys() - documented <= {"self", "cls"}


def test_no_test_module_imports_another():
    modules = {module for file in (REPOSITORY / "tests").rglob("*.py") for module in list_imported_modules(file)}
    assert [module for module in modules if re.search(r"(^|\.)(test_|conftest)", module)] == []
