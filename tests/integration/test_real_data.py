"""Regression bounds on the metrics for real data. docs/results.md has the measured figures."""

import re

import numpy as np
import onnxruntime
import pytest
from sklearn.metrics import roc_auc_score
from support.helpers import REPOSITORY, run_examples

import clearcbm as cc
from clearcbm.cli.main import main
from clearcbm.data.splits import TEST
from clearcbm.experiments.repeats import Trial, withhold_annotations
from clearcbm.metrics.evaluation import evaluate_model
from clearcbm.models.options import FitOptions
from clearcbm.training.preparation import prepare_dataset

pytestmark = pytest.mark.full


def write_wbcatt_subset(real_data, directory, step, test_step):
    """Write every `step`-th row of the release, and every `test_step`-th test row. All of it would take ten minutes."""
    release = real_data.absolute() / "wbcatt"
    directory.mkdir(exist_ok=True)
    (directory / "PBC_dataset_normal_DIB").symlink_to(release / "PBC_dataset_normal_DIB")
    for table in release.glob("pbc_attr_*.csv"):
        header, *rows = table.read_text().splitlines()
        (directory / table.name).write_text("\n".join([header, *rows[:: test_step if "test" in table.name else step]]))


@pytest.fixture(scope="module")
def wbcatt_quarter(real_data, tmp_path_factory):
    directory = tmp_path_factory.mktemp("wbcatt")
    write_wbcatt_subset(real_data, directory, step=4, test_step=8)
    assert main(["import", "wbcatt", str(directory), "--out", str(directory / "cases.csv")]) == 0
    return directory


@pytest.fixture(scope="module")
def wbcatt(wbcatt_quarter):
    """154 pixels is what the resolution search chooses for this table. The search has its own tests."""
    data = cc.read_table(wbcatt_quarter / "cases.csv")
    return data, cc.ConceptBottleneck(image_size=154).fit(data)


def read_feature_table(directory):
    return cc.read_table(
        directory / "cases.csv", features=directory / "features.npy", ignore="skin_type" * (directory.name == "skincon")
    )


def test_wbcatt_from_images(wbcatt, real_data):
    data, model = wbcatt
    metrics = model.evaluation
    assert metrics["top1"] >= 0.99 and metrics["concept_macro_f1"] >= 0.885 and metrics["coverage"] >= 0.94
    known = model.predict([data.paths[row] for row in np.flatnonzero(data.splits == TEST)])
    unseen = model.predict(real_data / "wbcatt/unseen")
    assert roc_auc_score([0] * len(known) + [1] * len(unseen), [-case.outlier_p for case in known + unseen]) > 0.93


def test_tutorial_examples_run(real_data, tmp_path):
    write_wbcatt_subset(real_data, tmp_path / "wbcatt", step=32, test_step=64)
    run_examples(REPOSITORY / "docs/tutorial.md", tmp_path)


def test_wbcatt_with_few_annotations(wbcatt):
    """As many annotated rows as a tenth of the whole release."""
    options = FitOptions(image_size=wbcatt[1].calibrated_model.backbone.image_size)
    trial = Trial(withhold_annotations(prepare_dataset(wbcatt[0], options), 0.4, seed=0), options)
    metrics = evaluate_model(trial.train_model("weighted"), trial.test_rows)
    assert metrics["concept_macro_f1"] >= 0.865 and metrics["top1"] >= wbcatt[1].evaluation["top1"] - 0.003


def test_finetuning_lowers_the_held_out_loss(wbcatt_quarter, caplog):
    """At 42 pixels the pretrained network is far from its training resolution, so fine-tuning helps quickly."""
    model = cc.ConceptBottleneck(image_size=42, finetune=True, batch_size=32, epochs=4, seed=1)
    with caplog.at_level("INFO", "clearcbm"):
        model.fit(wbcatt_quarter / "cases.csv")
    initial_loss, *epoch_losses = map(float, re.findall(r"held-out loss ([\d.]+)", caplog.text))
    assert min(epoch_losses) < 0.95 * initial_loss and model.evaluation["top1"] > 0.96, (initial_loss, epoch_losses)


def test_the_exported_model_matches_on_64_wbcatt_images(wbcatt, tmp_path):
    wbcatt[1].save(tmp_path / "m")
    model = cc.load(tmp_path / "m", precision="fp32")
    paths = wbcatt[0].paths[-64:]
    model.export(tmp_path / "m.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    cases = model.predict(paths)
    for path, case in zip(paths, cases, strict=True):
        scores, sets = session.run(["concepts", "label_set"], {"pixels": model.embedder().decode_pixels(path)[None]})
        assert np.abs(scores[0] - case.scores).max() < 0.001
        assert set(np.array(model.classes)[sets[0]]) == set(case.label_set)


@pytest.mark.parametrize(("name", "other_name", "min_top1"), [("cub100", "skincon", 0.95), ("skincon", "cub100", 0.66)])
def test_the_default_beats_the_paper_and_abstains_on_another_domain(real_data, name, other_name, min_top1):
    trial = Trial(prepare_dataset(read_feature_table(real_data / name), FitOptions()), FitOptions())
    models = {head: trial.train_model(head) for head in ("weighted", "clpc")}
    default_predictions, clpc_predictions = (model.predict(trial.test_rows.inputs) for model in models.values())
    top1 = [
        (predictions.distances.argmin(axis=1) == trial.test_rows.labels).mean()
        for predictions in (default_predictions, clpc_predictions)
    ]
    assert top1[0] > max(top1[1], min_top1)
    out_of_domain = models["weighted"].predict(np.load(real_data / other_name / "features.npy"))
    assert out_of_domain.sets.any(axis=1).mean() < 0.01


def test_the_wbcatt_importer_gives_the_reference_table(cli, real_data, tmp_path):
    cli("import", "wbcatt", real_data / "wbcatt", "--out", tmp_path / "cases.csv")
    imported = cc.read_table(tmp_path / "cases.csv")
    reference = cc.read_table(real_data / "wbcatt/cases.csv")
    assert [path.resolve() for path in imported.paths] == [path.resolve() for path in reference.paths]
    assert imported.schema == reference.schema
    assert np.array_equal(imported.codes, reference.codes)
    assert np.array_equal(imported.splits, reference.splits)
