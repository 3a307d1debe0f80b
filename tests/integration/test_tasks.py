"""The task is one option, however it is specified, and no module outside the tasks depends on its name or class."""

import ast

import pytest
from support.helpers import REPOSITORY, make_synthetic_table

import clearcbm as cc
from clearcbm.data.task_registry import TASKS

SOURCE_DIRECTORY = REPOSITORY / "src/clearcbm"
EXEMPT_PATHS = ("data/task_registry.py", "models/tasks.py")
TASK_CLASSES = {spec.task_class.partition(":")[2] for spec in TASKS.values()}
ORDER = ("nevus", "keratosis", "melanoma")


@pytest.mark.parametrize(
    ("table_keywords", "model_keywords"),
    [
        ({}, {"task": "ordinal", "order": "nevus,keratosis,melanoma"}),
        ({"order": ORDER}, {}),
        ({"codebook": {"task": "ordinal", "order": ORDER}}, {}),
        ({"codebook": {"order": ORDER[::-1]}}, {"order": ORDER}),
    ],
)
def test_task_and_order_reach_the_model_from_any_source(table_keywords, model_keywords):
    frame, features = make_synthetic_table(120)
    table = cc.read_table(frame, features=features, **table_keywords)
    model = cc.ConceptBottleneck(**model_keywords).fit(table).set_params(device="cpu").calibrate(confidence=0.9)
    assert (model.options.task, model.options.order, model.classes) == ("ordinal", ORDER, ORDER)


def test_task_keyword_overrides_the_order_of_a_codebook():
    frame, _ = make_synthetic_table(30)
    assert cc.read_table(frame, codebook={"order": ORDER}, task="multiclass").classes == tuple(sorted(ORDER))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"codebook": {"task": "ranking"}}, "task='ranking' is invalid: choose from multiclass, ordinal"),
        ({"task": "multiclass", "order": ORDER}, "the classes of task='multiclass' have no order"),
    ],
)
def test_invalid_task_is_rejected(keywords, message):
    with pytest.raises(cc.InputError, match=message):
        cc.read_table(make_synthetic_table(30)[0], **keywords)


def find_task_dependencies(source):
    """Return the line numbers in `source` that test a task's name, or that name a specific task's class."""

    def is_task_name(node):
        is_literal = isinstance(node, ast.Constant) and node.value in TASKS
        return is_literal or getattr(node, "id", None) == "ORDERED_TASK"

    def is_task_dependency(node):
        if isinstance(node, ast.Compare | ast.pattern):
            return any(map(is_task_name, ast.walk(node)))
        return any(getattr(node, key, None) in TASK_CLASSES for key in ("id", "attr", "name"))

    return sorted({node.lineno for node in ast.walk(ast.parse(source)) if is_task_dependency(node)})


def test_no_module_branches_on_the_class_or_name_of_a_task():
    dependencies = [
        f"{relative_path}:{line_number}"
        for path in SOURCE_DIRECTORY.rglob("*.py")
        if (relative_path := path.relative_to(SOURCE_DIRECTORY).as_posix()) not in EXEMPT_PATHS
        for line_number in find_task_dependencies(path.read_text(encoding="utf-8"))
    ]
    assert dependencies == []


@pytest.mark.parametrize(
    "source",
    [
        "isinstance(task, OrdinalTask)",
        "from clearcbm.models.tasks import MulticlassTask",
        "options.task == 'multilabel'",
        "name in (ORDERED_TASK,)",
        "match name:\n    case 'ordinal': pass",
    ],
)
def test_task_dependency_check_detects_each_kind_of_branch(source):
    assert find_task_dependencies(source)
