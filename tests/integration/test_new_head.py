"""Adding a head takes one module and one registry entry, and no other module depends on a head's class or name."""

import ast
import json

import numpy as np
import pytest
from support.helpers import REPOSITORY, make_class_scores, make_clinic_table, make_synthetic_table, run_python

import clearcbm as cc
from clearcbm.cli.parser import build_parser
from clearcbm.data.rows import Rows
from clearcbm.models.head_registry import HEADS, HeadSpec, list_unrestricted_heads
from clearcbm.models.options import HeadOptions
from clearcbm.training.heads.trainer import create_head_trainer

SOURCE_DIRECTORY = REPOSITORY / "src/clearcbm"
BUILT_IN_HEADS = dict(HEADS)
CENTROID_SPEC = HeadSpec(
    title="nearest centroid",
    trainer="support.centroid_head:CentroidTrainer",
    head_class="support.centroid_head:CentroidHead",
)
# The heads' own modules, and the migrations, which describe the heads of past releases.
EXEMPT_PATHS = (
    "models/heads.py",
    "models/checklist.py",
    "models/head_registry.py",
    "training/heads/",
    "serialization/migrations.py",
)


@pytest.fixture(scope="module", autouse=True)
def register_centroid_head():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(HEADS, "centroid", CENTROID_SPEC)
        yield


@pytest.fixture(scope="module")
def model():
    frame, features = make_clinic_table()
    table = cc.read_table(frame, features=features, given="age")
    return cc.ConceptBottleneck(head="centroid", positive="malignant").fit(table)


@pytest.mark.parametrize(
    "options",
    [{}, {"folds": 3}, {"strategy": "independent"}, pytest.param({"strategy": "joint"}, marks=pytest.mark.full)],
)
def test_new_head_fits_and_calibrates(options):
    model = cc.ConceptBottleneck(head="centroid", **options).fit(*make_synthetic_table())
    metrics = model.evaluate(*make_synthetic_table(1000, seed=1))
    assert metrics["top1"] > 0.8 and metrics["coverage"] > 0.92 and metrics["calibration"]["error"] < 0.08


def test_new_head_saves_and_loads(model, tmp_path):
    model.save(tmp_path / "model")
    loaded = cc.load(tmp_path / "model")
    frame, features = make_clinic_table(50, seed=1)
    assert loaded.predict(frame, features).to_frame().equals(model.predict(frame, features).to_frame())
    assert str(loaded.rules()) == str(model.rules()) and "no fixed rules" in str(loaded.rules())


def test_new_head_explains_and_takes_interventions(model):
    frame, features = make_clinic_table(10, seed=1)
    for case in model.predict(frame, features):
        benign, malignant = (case.correct({"sign": value, "texture": value}) for value in ("no", "yes"))
        assert malignant.risk > benign.risk
        assert case.next_question() in ("texture", "sign", "shape")
        for label in model.classes:
            assert sum(malignant.explain(label).parts.values()) == pytest.approx(malignant.distances[label])
    frame, features = make_synthetic_table()
    multiclass_model = cc.ConceptBottleneck(head="centroid").fit(frame, features)
    case = multiclass_model.predict(features=features[:1])[0]
    for label in multiclass_model.classes:
        assert case.correct(case.counterfactual(label).edits).nearest == label


def test_new_head_is_corrected_for_a_site(model):
    frame, features = make_clinic_table(3000, seed=1)
    is_sampled = ((frame.label == "benign") | (frame.index % 5 == 0)).to_numpy()
    frame, features = frame[is_sampled], features[is_sampled]
    corrected = model.calibrate(frame[:1000], features[:1000])
    original_metrics, metrics = (variant.evaluate(frame[1000:], features[1000:]) for variant in (model, corrected))
    assert original_metrics["mean_risk"] > metrics["prevalence"] + 0.1
    assert metrics["mean_risk"] == pytest.approx(metrics["prevalence"], abs=0.03)


@pytest.mark.parametrize("head_name", [*list_unrestricted_heads(), "centroid"])
def test_head_never_predicts_a_class_without_training_rows(head_name):
    scores, labels = make_class_scores()
    is_trained = labels != 1
    rows = Rows.from_scores(scores[is_trained], labels[is_trained], 4)
    predicted = create_head_trainer(HeadOptions(head=head_name)).fit(rows).compute_distances(scores).argmin(axis=1)
    assert 1 not in predicted and (predicted == labels)[is_trained].mean() > 0.95


def test_new_head_works_on_the_command_line(cli, feature_model, tmp_path, capsys):
    with pytest.raises(SystemExit):
        build_parser().parse_args(["fit", "--help"])
    assert "checklist,centroid" in capsys.readouterr().out
    inputs = (feature_model.table, "--features", feature_model.features_path)
    cli("fit", *inputs, "--head", "centroid", "--out", tmp_path / "model")
    records = [json.loads(line) for line in cli("predict", tmp_path / "model", *inputs).out.splitlines()]
    assert np.mean([record["nearest"] for record in records] == feature_model.frame.label) > 0.8
    assert (
        "near this case"
        in cli("explain", tmp_path / "model", *inputs[1:], "--row", 0, "--out", tmp_path / "case.html").out
    )


@pytest.mark.full
def test_new_head_exports_to_onnx(model, tmp_path):
    import onnxruntime

    frame, features = make_clinic_table(50, seed=1)
    model.export(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    inputs = {"features": features, "given": frame[["_age"]].to_numpy(np.float32)}
    distances, refer = session.run(["distances", "refer"], inputs)
    expected = model.predict(frame, features).to_frame()
    assert distances == pytest.approx(expected.filter(like="distance:").to_numpy(), abs=1e-3)
    assert refer.tolist() == expected.refer.tolist()


def test_loading_a_model_imports_no_trainer(feature_model):
    code = "import sys, clearcbm; clearcbm.load(sys.argv[1]); print([m for m in sys.modules if '.training.heads' in m])"
    assert run_python(code, feature_model.directory).strip() == "[]"


def find_head_dependencies(source):
    """Return the line numbers in `source` that test a head's name or class, or that name a specific head's class."""
    head_classes = {spec.head_class.partition(":")[2] for spec in BUILT_IN_HEADS.values()}
    trainer_classes = {spec.trainer.partition(":")[2] for spec in BUILT_IN_HEADS.values()}
    # `RuleHead` is also the result of `linearize_at`, so any module may name it, but none may test for it.
    private_classes = (head_classes | trainer_classes) - {"RuleHead"}

    def get_names(node):
        return {getattr(child, key, None) for child in ast.walk(node) for key in ("id", "attr", "name")}

    def has_head_name(node):
        return any(isinstance(child, ast.Constant) and child.value in BUILT_IN_HEADS for child in ast.walk(node))

    def is_head_dependency(node):
        if isinstance(node, ast.Name | ast.Attribute | ast.alias):
            return bool(get_names(node) & private_classes)
        if isinstance(node, ast.Compare | ast.pattern):
            return has_head_name(node) or "head.kind" in ast.unparse(node) or bool(get_names(node) & head_classes)
        is_type_test = isinstance(node, ast.Call) and ast.unparse(node.func) in ("isinstance", "issubclass")
        return is_type_test and bool(get_names(node) & head_classes)

    return sorted({node.lineno for node in ast.walk(ast.parse(source)) if is_head_dependency(node)})


def test_no_module_branches_on_the_class_or_name_of_a_head():
    dependencies = [
        f"{relative_path}:{line_number}"
        for path in SOURCE_DIRECTORY.rglob("*.py")
        if not (relative_path := path.relative_to(SOURCE_DIRECTORY).as_posix()).startswith(EXEMPT_PATHS)
        for line_number in find_head_dependencies(path.read_text(encoding="utf-8"))
    ]
    assert dependencies == []


@pytest.mark.parametrize(
    "source",
    [
        "isinstance(head, RuleHead)",
        "type(head) is heads.RuleHead",
        "from clearcbm.models.heads import MlpHead",
        "options.head == 'clpc'",
        "name not in ('mlp', 'logistic')",
        "model.head.kind == 'rules'",
        "match name:\n    case 'weighted': pass",
        "match head:\n    case RuleHead(): pass",
    ],
)
def test_head_dependency_check_detects_each_kind_of_branch(source):
    assert find_head_dependencies(source)
