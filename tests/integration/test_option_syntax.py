"""An error or log message names an option as a keyword in Python, and as a flag in a command."""

import ast
import re

import pytest
from support.helpers import REPOSITORY

import clearcbm as cc
from clearcbm.cli.parser import build_parser

SOURCE_DIRECTORY = REPOSITORY / "src/clearcbm"
FLAG_PATTERN = re.compile(r"(?<![\w-])--[a-z][a-z-]*")
COMMAND_PATTERN = re.compile(r"`clearcbm [^`]*`")  # a complete command is valid advice in either interface
MESSAGE_CALL_PATTERN = re.compile(r"\w*Error|log\.\w+|warnings\.warn")
# The strings of these sources are also reports, help texts or generated files, so only their message calls are scanned.
OUTPUT_SOURCES = ("reporting/", "models/options.py", "data/tables/codebook_draft.py")


def list_parser_flags():
    commands = build_parser()._subparsers._group_actions[0].choices.values()
    return {flag for command in commands for flag in command._option_string_actions}


def find_flag_literals(source, flags, message_calls_only=False):
    """Return the (line, flag) of each of `flags` in a string literal of `source`, outside docstrings and commands."""
    tree = ast.parse(source)
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    roots = [tree]
    if message_calls_only:
        calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
        roots = [call for call in calls if MESSAGE_CALL_PATTERN.fullmatch(ast.unparse(call.func))]
    return [
        (node.lineno, flag)
        for root in roots
        for node in ast.walk(root)
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings
        for flag in FLAG_PATTERN.findall(COMMAND_PATTERN.sub("", node.value))
        if flag in flags
    ]


def test_scan_finds_flags_in_messages_only():
    source = (
        '"""Uses --seed."""\n'
        'hint = "add --folds 5, or run `clearcbm rules MODEL --all`"\n'
        'log.warning(f"{path}: pass --root, or --shm-size")'
    )
    assert find_flag_literals(source, list_parser_flags()) == [(2, "--folds"), (3, "--root")]
    assert find_flag_literals(source, list_parser_flags(), message_calls_only=True) == [(3, "--root")]


def test_no_message_outside_the_cli_spells_a_flag():
    flags = list_parser_flags()
    violations = []
    for path in sorted(SOURCE_DIRECTORY.rglob("*.py")):
        name = path.relative_to(SOURCE_DIRECTORY).as_posix()
        if not name.startswith("cli/"):
            literals = find_flag_literals(path.read_text(encoding="utf-8"), flags, name.startswith(OUTPUT_SOURCES))
            violations += [f"{name}:{line}: {flag}" for line, flag in literals]
    assert not violations, "use format_option in:\n" + "\n".join(violations)


@pytest.mark.parametrize(
    ("call", "keyword", "command", "flag"),
    [
        (
            lambda fixture: cc.ConceptBottleneck(sensitivity=0.9),
            "positive=",
            "fit {table} --out {output} --sensitivity 0.9",
            "--positive",
        ),
        (
            lambda fixture: cc.ConceptBottleneck(false_alarms=0.9),
            "false_alarms",
            "fit {table} --out {output} --false-alarms 0.9",
            "--false-alarms",
        ),
        (
            lambda fixture: cc.ConceptBottleneck().fit(
                fixture.table, fixture.features_path, predictions="held-out.csv"
            ),
            "folds=5",
            "fit {table} --features {features} --out {output} --predictions held-out.csv",
            "--folds 5",
        ),
        (
            lambda fixture: cc.ConceptBottleneck(finetune=True).fit(fixture.table, fixture.features_path),
            "finetune=True",
            "fit {table} --features {features} --out {output} --finetune",
            "--finetune",
        ),
        (
            lambda fixture: fixture.model.evaluate(fixture.table, against="no such"),
            "against='no such'",
            "evaluate {model} {table} --features {features} --against no_such",
            "--against no_such",
        ),
        (
            lambda fixture: fixture.model.predict(features=fixture.features_path, readings=True),
            "readings=True",
            "predict {model} --features {features} --readings",
            "--readings",
        ),
        (
            lambda fixture: fixture.model.predict(features=fixture.features_path, given={"veil": "yes"}),
            "given= applies",
            "predict {model} --features {features} --set veil=yes",
            "--set applies",
        ),
    ],
    ids=["positive", "false_alarms", "folds", "finetune", "against", "readings", "given"],
)
def test_one_mistake_names_the_keyword_in_python_and_the_flag_in_a_command(
    cli, feature_model, tmp_path, monkeypatch, call, keyword, command, flag
):
    monkeypatch.chdir(tmp_path)
    paths = {"table": feature_model.table, "features": feature_model.features_path, "model": feature_model.directory}
    command_error = cli(*(token.format(**paths, output="output") for token in command.split()), status=2).err
    assert flag in command_error
    assert keyword not in command_error
    with pytest.raises(
        cc.InputError, match=re.escape(keyword)
    ) as python_error:  # after the command restored the syntax
        call(feature_model)
    assert not FLAG_PATTERN.search(str(python_error.value))


def test_an_output_path_error_is_the_same_for_the_out_flag_and_its_keywords(cli, feature_model, tmp_path):
    """--out is `file` in `report` and `folder` in `save`, so the message names the path."""
    (tmp_path / "notes.txt").touch()
    inputs = (feature_model.table, "--features", feature_model.features_path)
    for write_output, command, path in [
        (feature_model.model.report, ("evaluate", feature_model.directory), tmp_path / "report.pdf"),
        (feature_model.model.save, ("fit",), tmp_path),
    ]:
        with pytest.raises(cc.InputError, match=re.escape(str(path))) as python_error:
            write_output(path)
        assert not re.search(r"--out|\b(out|file|folder)=", str(python_error.value))
        assert cli(*command, *inputs, "--out", path, status=2).err == f"clearcbm: {python_error.value}\n"


def test_a_log_message_names_the_keyword_in_python_and_the_flag_in_a_command(cli, feature_model, caplog):
    scheduler = "inproc://unused"  # never contacted, since features need no embedding
    feature_model.model.predict(features=feature_model.features, scheduler=scheduler)
    assert "scheduler= only" in caplog.text
    captured = cli(
        "predict", feature_model.directory, "--features", feature_model.features_path, "--scheduler", scheduler
    )
    assert "--scheduler only" in captured.err
