"""`get_params`, `set_params` and `sklearn.base.clone` on `ConceptBottleneck`."""

import copy
import inspect
import pickle
from pathlib import Path

import numpy as np
import pytest
from sklearn.base import clone
from support.helpers import run_python

import clearcbm as cc


def predict_records(model, features):
    return [case.to_dict() for case in model.predict(features=features[:20])]


def test_get_params_returns_the_objects_that_were_passed():
    arguments = {
        "positive": ["melanoma"],
        "backbone": Path("weights"),
        "checklist": Path("points.toml"),
        "coverage": "auto",
        "features": np.zeros((3, 2)),
        "scheduler": "inproc://unused",
        "folds": np.int64(5),
    }
    model = cc.ConceptBottleneck(**arguments)
    params = model.get_params()
    assert params.keys() == inspect.signature(cc.ConceptBottleneck).parameters.keys()
    assert all(params[name] is value for name, value in arguments.items())
    assert (params["head"], model.options.head) == ("weighted", "checklist")
    assert clone(model).options == model.options
    params["seed"] = 7
    assert model.get_params()["seed"] == 0


def test_clone_is_unfitted_and_refits_to_the_same_model(feature_model):
    model = cc.ConceptBottleneck(features=feature_model.features, positive=["melanoma"]).fit(feature_model.table)
    cloned = clone(model)
    with pytest.raises(cc.InputError, match="not fitted"):
        cloned.rules()
    assert cloned.fit(feature_model.table).evaluation == model.evaluation


def test_clone_of_a_loaded_or_recalibrated_model_has_its_options(feature_model):
    model = cc.load(feature_model.directory, device="cpu").calibrate(confidence=0.8)
    cloned = clone(model)
    assert (cloned.options, cloned.identity) == (model.options, None)
    assert (cloned.get_params()["confidence"], cloned.get_params()["device"]) == (0.8, "cpu")


def test_set_params_resolves_auto_again():
    model = cc.ConceptBottleneck()
    assert model.set_params(head="clpc") is model
    assert (model.get_params()["coverage"], model.options.coverage) == ("auto", "marginal")


def test_an_iterator_argument_survives_set_params_and_clone():
    model = cc.ConceptBottleneck(positive=iter(["melanoma"])).set_params(seed=1)
    assert clone(model).options.positive == ("melanoma",)


@pytest.mark.parametrize(
    "params", [{"confidence": 0.8}, {"head": "clpc"}, {"features": "other.npy"}, {"seed": 1, "device": "cpu"}]
)
def test_changing_a_training_param_discards_the_fit(feature_model, params, tmp_path):
    model = cc.load(feature_model.directory).set_params(**params)
    assert model.identity is None
    for use_model in (model.rules, lambda: model.evaluation, lambda: model.save(tmp_path / "model")):
        with pytest.raises(cc.InputError, match="set_params"):
            use_model()


@pytest.mark.parametrize(
    "params",
    [
        {},
        {"confidence": 0.95, "coverage": "auto"},
        {"device": "cpu", "precision": "fp32", "skip_unreadable": True, "scheduler": "inproc://unused"},
    ],
)
def test_equal_or_runtime_params_keep_the_fit(feature_model, params):
    model = cc.load(feature_model.directory).set_params(**params)
    assert params.items() <= model.get_params().items()
    assert model.identity == feature_model.model.identity
    assert predict_records(model, feature_model.features) == predict_records(
        feature_model.model, feature_model.features
    )


def test_changing_a_runtime_param_replaces_the_embedder(image_model):
    model = cc.load(image_model.directory)
    model.embedder()
    with pytest.raises(cc.InputError, match="tpu"):
        model.set_params(device="tpu").predict(image_model.images[0])


def test_a_case_keeps_its_heat_maps_after_its_model_changes(image_model):
    model = cc.load(image_model.directory)
    case = model.predict(image_model.images[0])[0]
    expected = case.heat_maps()
    model.set_params(image_size=64)
    np.testing.assert_equal(case.heat_maps(), expected)


@pytest.mark.parametrize(
    ("params", "message"), [({"confidence": 95}, "confidence"), ({"confidense": 0.9}, "no parameter 'confidense'")]
)
def test_invalid_params_change_nothing(feature_model, params, message):
    model = cc.load(feature_model.directory)
    expected = model.get_params()
    with pytest.raises(cc.InputError, match=message):
        model.set_params(seed=3, **params)
    assert (model.get_params(), model.evaluation) == (expected, feature_model.model.evaluation)


def test_constructor_validates_immediately():
    with pytest.raises(cc.InputError, match="confidence"):
        cc.ConceptBottleneck(confidence=95)


@pytest.mark.parametrize("copy_model", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_fitted_model_can_be_copied_after_use(image_model, copy_model):
    image = image_model.images[0]
    expected = image_model.model.predict(image)[0].to_dict()
    assert copy_model(image_model.model).predict(image)[0].to_dict() == expected


def test_params_do_not_import_sklearn():
    code = "import sys, clearcbm; clearcbm.ConceptBottleneck().set_params(seed=1).get_params()"
    assert run_python(f"{code}; print('sklearn' in sys.modules)").strip() == "False"
