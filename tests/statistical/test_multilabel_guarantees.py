"""The guarantees of a multilabel model, over repeated calibration samples with a rare and a partly unknown label."""

import numpy as np
from support.multilabel import LABELS, make_multilabel_table

import clearcbm as cc

CONFIDENCE = SENSITIVITY = 0.9
SAMPLE_COUNT = 20


def test_each_label_and_the_whole_case_keep_their_bounds():
    frame, features, _ = make_multilabel_table(900)
    options = {"confidence": CONFIDENCE, "sensitivity": SENSITIVITY, "positive": LABELS, "coverage": "marginal"}
    model = cc.ConceptBottleneck(**options).fit(
        cc.read_table(frame, features=features, label=LABELS, task="multilabel")
    )
    _, population_features, truth = make_multilabel_table(8000, seed=1000)
    has_any_label = truth.any(axis=1)
    results = []
    for seed in range(1, SAMPLE_COUNT + 1):
        frame, features, _ = make_multilabel_table(500, seed, unknown_fraction=0.5)
        batch = model.calibrate(frame, features).calibrated_model.predict(population_features)
        is_covered = np.where(truth, batch.sets[:, :, 1], batch.sets[:, :, 0])
        sensitivities = [target.refer[truth[:, index]].mean() for index, target in enumerate(batch.targets)]
        case_results = is_covered.all(axis=1).mean(), batch.refer[has_any_label].mean(), batch.refer.mean()
        results.append([*is_covered.mean(axis=0), *sensitivities, *case_results])
    coverages, sensitivities, case_results = np.split(np.array(results), 3, axis=1)
    joint_coverage, case_sensitivity, referral_rate = case_results.T

    # The margins of the means are about two standard errors, and those of the worst samples about three deviations.
    assert (coverages.mean(axis=0) > CONFIDENCE - 0.01).all() and coverages.min() > CONFIDENCE - 0.06
    assert (sensitivities.mean(axis=0) > SENSITIVITY - 0.02).all() and sensitivities.min() > SENSITIVITY - 0.16
    assert joint_coverage.min() > 1 - len(LABELS) * (1 - CONFIDENCE)
    assert case_sensitivity.min() > 1 - (1 - SENSITIVITY) * truth[has_any_label].sum(axis=1).mean()
    # Neither full sets nor referring everyone meets the bounds here.
    assert joint_coverage.mean() < CONFIDENCE and referral_rate.mean() < 0.95
