"""Write the v2 directory from synthetic data, with a checkout of commit 0c3e349 (model format 2, store version 2).

    PYTHONPATH=CHECKOUT/src python tests/compatibility/released/write_v2.py /srv/study

The argument is a new working directory. Its path is stored in the image models, the stores and the exports.
"""

# ruff: noqa: I001
# The clearcbm names below are those of that commit, and must not follow later renames.

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from answers import FEATURE_MODELS, IMAGE_MODELS, collect_answers
from fastapi.testclient import TestClient
from PIL import Image

import clearcbm as cc
from clearcbm.apps.cli import main
from clearcbm.apps.review.annotate.annotation import Annotation
from clearcbm.apps.review.annotate.study import Study
from clearcbm.apps.review.api import create_app
from clearcbm.apps.review.events import Author
from clearcbm.apps.review.worklist import Worklist
from clearcbm.data.synthetic import write_demo

MODELS_DIRECTORY = Path(__file__).parent
CASE_COUNT = 6
CHECKLIST = 'threshold = 3\n[points]\nveil = 2\n"streaks=irregular" = 2\n"age over 60" = 1\n'
CODEBOOK = {
    "image": "{id}.jpg",
    "label": ["KER", "MEL", "NEV"],
    "group": "patient",
    "unknown": ["?"],
    "classes": {"melanoma": ["MEL"], "other": ["*"]},
    "concepts": {
        "veil": {"column": "Schleier", "values": {"yes": ["ja"], "no": ["nein"]}, "about": "A blue-white area"},
        "dots": {"column": "findings", "contains": "dots"},
        "streaks": {"values": ["absent", "regular", "irregular"]},
        "redness": {"range": [1, 5], "unknown": ["9"]},
    },
}


def generate_table(row_count, seed, class_probabilities=(0.25, 0.35, 0.4)):
    """Return a table with concepts, covariates and groups, and its 8 features."""
    rng = np.random.default_rng(seed)
    labels = rng.choice(3, row_count, p=class_probabilities)
    flags = rng.random((row_count, 2)) < np.array([[0.1, 0.8], [0.85, 0.5], [0.1, 0.15]])[labels]
    streaks = np.where(rng.random(row_count) < 0.8, labels, rng.integers(3, size=row_count))
    redness = np.clip(np.round(rng.normal(2 + (labels == 1), 1)), 1, 5).astype(int)
    signal = np.column_stack([flags, np.eye(3)[streaks], redness / 3]) @ np.random.default_rng(99).normal(size=(6, 8))
    table = {
        "image": [f"synthetic-{seed}-{index}.jpg" for index in range(row_count)],
        "label": np.array(["keratosis", "melanoma", "nevus"])[labels],
        "group": [f"synthetic-{seed}-{index * 4 // 5}" for index in range(row_count)],
        "veil": np.where(flags[:, 0], "yes", "no"),
        "dots": np.where(flags[:, 1], "yes", "no"),
        "streaks": np.array(["absent", "irregular", "regular"])[streaks],
        "_redness": redness,
        "_age": np.where(np.arange(row_count) % 9 == 1, np.nan, np.round(rng.normal(50 + 15 * (labels == 1), 10))),
        "_site": np.where(rng.random(row_count) < 0.2 + 0.4 * (labels == 1), "face", "arm"),
    }
    return pd.DataFrame(table), (signal + 0.6 * rng.normal(size=signal.shape)).astype(np.float32)


def recode_table(table):
    """Return `table` in the columns and spellings that CODEBOOK describes."""
    one_hot = {name[:3].upper(): (table.label == name).astype(int) for name in ("keratosis", "melanoma", "nevus")}
    columns = {
        "id": table.image.str.removesuffix(".jpg"),
        "patient": table.group,
        "Schleier": table.veil.map({"yes": "ja", "no": "nein"}).mask(table.index % 7 == 2, "?"),
        "findings": table.dots.map({"yes": "scale, dots", "no": "scale"}),
        "streaks": table.streaks,
        "redness": table._redness.mask(table.index % 11 == 3, 9),
    }
    return pd.DataFrame(columns | one_hot)


def fit_feature_models(output):
    cases, case_features = generate_table(CASE_COUNT, seed=1)
    case_features[-1] += 30  # an outlier, on which the models abstain
    cases.assign(dots=cases.dots.mask(cases.index % 2 == 0)).to_csv(output / "cases.csv", index=False)
    recode_table(cases).to_csv(output / "codebook-cases.csv", index=False)
    np.save(output / "features.npy", case_features)

    table, features = generate_table(400, seed=0)
    plain = cc.read_table(table, features=features)
    with_covariates = cc.read_table(table, features=features, given="_age,_site")
    small = cc.read_table(table[:150], features=features[:150], given="_age,_site")
    recoded = cc.read_table(recode_table(table), features=features, codebook=CODEBOOK)
    (checklist := output.parent / "checklist.toml").write_text(CHECKLIST)
    site_model = (
        cc.ConceptBottleneck(positive="melanoma").fit(plain).calibrate(*generate_table(300, 2, (0.8, 0.1, 0.1)))
    )
    assert site_model.fitted.site is not None
    return {
        "referral": cc.ConceptBottleneck(positive="melanoma", sensitivity=0.9).fit(with_covariates, by="_site"),
        "folds": cc.ConceptBottleneck(positive="melanoma", sensitivity=0.9, folds=3).fit(small),
        "checklist": cc.ConceptBottleneck(head="checklist", positive="melanoma", sensitivity=0.9).fit(with_covariates),
        "fixed-checklist": cc.ConceptBottleneck(checklist=checklist, positive="melanoma").fit(with_covariates),
        "codebook": cc.ConceptBottleneck().fit(recoded),
        "site": site_model,
    }


def fit_image_models(output):
    backbone = shutil.copytree(MODELS_DIRECTORY / "v1/backbone", output.parent / "backbone")
    demo_table = write_demo(output.parent / "demo", images=200)
    demo = pd.read_csv(demo_table)[["image", "label", "group", "colour", "streaks"]]
    demo.assign(_region="40 40 184 184").to_csv(demo_table, index=False)

    cases = demo[:CASE_COUNT].assign(image=[f"pictures/synthetic-{index}.png" for index in range(CASE_COUNT)])
    (output / "pictures").mkdir()
    for source, target in zip(demo.image, cases.image, strict=False):
        Image.open(demo_table.parent / source).resize((32, 32)).save(output / target)
    mask = Image.new("L", (32, 32))
    mask.paste(255, (8, 6, 24, 26))
    mask.save(output / "pictures/mask.png")
    cases.assign(_region=["pictures/mask.png", "6 6 26 26"] * 3).to_csv(output / "images.csv", index=False)
    options = {"backbone": backbone, "precision": "fp32"}
    return {
        "images": cc.ConceptBottleneck(**options).fit(demo_table),
        "region": cc.ConceptBottleneck(**options).fit(cc.read_table(demo_table, region="_region")),
    }


def export_store(output, name, *arguments):
    flags = ("--store", output / f"{name}-store", "--export", output / f"{name}-export.csv")
    assert main([str(argument) for argument in (*arguments, *flags)]) == 0


def write_review_store(output):
    """Record two readers' blind reads, a conflict, a settled conflict, a replacement and an undo."""
    features = str(output / "features.npy")
    worklist = Worklist(
        cc.load(output / "referral"), [str(output / "cases.csv")], output / "review-store", features=features
    )
    keys = list(worklist.listed)
    worklist.correct(keys[0], {"dots": "yes"}, Author("A", "tab-a", blind=True))
    worklist.decide(keys[0], "nevus", Author("B", "tab-b", blind=True))
    worklist.decide(keys[0], "melanoma", Author("A", "tab-a", blind=True))
    worklist.decide(keys[1], "nevus", Author("A", "tab-a"))
    worklist.decide(keys[1], "melanoma", Author("B", "tab-b", settles=True))
    worklist.correct(keys[2], {"_age": 101}, Author("A", "tab-a"))
    old_age = worklist.sheet.values(worklist.listed[keys[2]].content, "_age")
    worklist.replace_in_table(keys[2], "_age", old_age, worklist.review(keys[2]).values["_age"], Author("A", "tab-a"))
    worklist.undo(keys[3], worklist.decide(keys[3], "keratosis"))
    export_store(output, "review", "review", output / "referral", output / "cases.csv", "--features", features)


def write_upload_store(output):
    """Record an upload with a mask, one with a box, and one that is removed again."""
    worklist = Worklist(cc.load(output / "region"), [], output / "upload-store")
    client = TestClient(create_app(worklist), base_url="http://localhost")
    regions = [(output / "pictures/mask.png").read_bytes(), (4, 4, 28, 28), (2, 2, 20, 20)]
    for index, region in enumerate(regions):
        name = f"synthetic-{index}.png"
        key = worklist.upload(name, (output / "pictures" / name).read_bytes(), region)
        client.post(f"/api/cases/{key}/decide?reader=A", json={"label": "mole-like"}).raise_for_status()
    worklist.remove(key)
    export_store(output, "upload", "review", output / "region")


def write_annotation_store(output):
    """Record the drawn splits, one finished image and one that is started."""
    table = output / "diagnoses.csv"
    pd.read_csv(output / "images.csv")[["image"]].assign(label=["a", "b"] * 3).to_csv(table, index=False)
    (codebook := output / "concepts.toml").write_text('[concepts.veil]\nvalues = ["no", "yes"]\n')
    annotation = Annotation(Study(table, {"codebook": str(codebook)}), output / "annotation-store", seed=3)
    first, second, *_ = annotation.listed
    annotation.correct(first, {"veil": "yes"}, Author("A"))
    annotation.finish(first, Author("A"))
    annotation.correct(second, {"veil": "no"}, Author("B"))
    export_store(output, "annotation", "annotate", table, "--codebook", codebook)


def write_fixtures(working_directory):
    (output := working_directory / "v2").mkdir(parents=True)
    models = fit_feature_models(output) | fit_image_models(output)
    for name in (*FEATURE_MODELS, *IMAGE_MODELS):
        models[name].save(output / name)
        for document in [*(output / name).glob("report*"), output / name / "README.md"]:
            document.unlink()
        model = cc.load(output / name)
        assert json.loads((output / name / "model.json").read_text())["format_version"] == 2
        expected = {"identity": model.identity, "answers": collect_answers(model, name, output)}
        (output / name / "expected.json").write_text(json.dumps(expected))
    write_review_store(output)
    write_upload_store(output)
    write_annotation_store(output)
    shutil.copytree(output, MODELS_DIRECTORY / "v2")


if __name__ == "__main__":
    write_fixtures(Path(sys.argv[1]))
