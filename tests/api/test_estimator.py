"""`PrototypeClassifier`."""

import numpy as np
import pandas as pd
import pytest
from mapie.classification import SplitConformalClassifier
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler
from sklearn.utils.estimator_checks import parametrize_with_checks
from support.helpers import make_class_scores

from clearcbm import InputError, PrototypeClassifier

pytestmark = pytest.mark.full


@pytest.mark.filterwarnings("ignore:scores outside", "ignore:.*same prototype")
@parametrize_with_checks([PrototypeClassifier(), PrototypeClassifier("clpc")])
def test_scikit_learn_contract(estimator, check):
    check(estimator)


def test_grid_search_over_a_pipeline_keeps_dataframe_column_names():
    scores, labels = make_class_scores()
    frame = pd.DataFrame(scores).add_prefix("concept ")
    class_names = np.array(list("wxyz"))[labels]
    pipeline = make_pipeline(MinMaxScaler(clip=True).set_output(transform="pandas"), PrototypeClassifier())
    search = GridSearchCV(pipeline, {"prototypeclassifier__method": ["weighted", "clpc"]}, cv=2).fit(frame, class_names)
    assert search.score(frame, class_names) > 0.95
    assert list(search.best_estimator_[-1].feature_names_in_) == list(frame.columns)


def test_clpc_prediction_sets_match_equations_11_and_12():
    classifier = PrototypeClassifier("clpc").fit(*make_class_scores())
    calibration_scores, calibration_labels = make_class_scores(199, seed=1)
    test_scores, _ = make_class_scores(seed=2)
    expected_distances = np.abs(test_scores[:, None] - classifier.prototypes_).sum(axis=2)
    threshold = np.sort(np.abs(calibration_scores - classifier.prototypes_[calibration_labels]).sum(axis=1))[189]
    sets = classifier.conformalize(calibration_scores, calibration_labels, confidence=0.95).predict_set(test_scores)
    assert classifier.distances(test_scores) == pytest.approx(expected_distances)
    assert sets.dtype == bool
    assert (sets == (expected_distances <= threshold)).all()
    assert not sets.any(axis=1).all()


@pytest.mark.parametrize("row_count", [100, 199, 333])
def test_conformal_threshold_matches_mapie(row_count):
    classifier = PrototypeClassifier().fit(*make_class_scores(noise_std=0.7))
    calibration_data = make_class_scores(row_count, seed=1, noise_std=0.7)
    test_scores, _ = make_class_scores(seed=2, noise_std=0.7)
    mapie = SplitConformalClassifier(classifier, confidence_level=0.95, conformity_score="lac", prefit=True)
    expected_sets = mapie.conformalize(*calibration_data).predict_set(test_scores)[1][..., 0]
    actual_sets = classifier.conformalize(*calibration_data).predict_set(test_scores)
    assert classifier.thresholds_[0] == pytest.approx(mapie._mapie_classifier.quantiles_[0])
    assert (actual_sets == expected_sets)[expected_sets.any(axis=1)].all()


def test_invalid_calibration_raises_or_warns():
    scores, labels = make_class_scores()
    classifier = PrototypeClassifier().fit(scores, labels)
    with pytest.raises(NotFittedError, match="conformalize"):
        classifier.predict_set(scores)
    with pytest.raises(InputError, match="training rows"):
        classifier.conformalize(scores, labels)
    with pytest.warns(UserWarning, match="needs 19 calibration rows"):
        assert classifier.conformalize(*make_class_scores(18, seed=1)).predict_set(scores).all()
    with pytest.raises(NotFittedError, match="conformalize"):
        classifier.fit(scores, labels).predict_set(scores)
