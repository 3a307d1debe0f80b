"""The option classes of the stages, and their validation."""

import inspect
from dataclasses import fields

import pytest

from clearcbm.models.options import CalibrationOptions, ConceptOptions, EncoderOptions, FitOptions, HeadOptions
from clearcbm.utils.errors import InputError, use_flag_syntax


def test_each_option_is_declared_in_exactly_one_class():
    declared = [name for base in FitOptions.__mro__ for name in inspect.get_annotations(base)]
    assert sorted(declared) == sorted(option.name for option in fields(FitOptions))


@pytest.mark.parametrize(
    ("options_class", "foreign_keyword"),
    [(EncoderOptions, "head"), (HeadOptions, "neighbours"), (ConceptOptions, "epochs"), (CalibrationOptions, "solver")],
)
def test_stage_options_exclude_those_of_other_stages(options_class, foreign_keyword):
    assert hasattr(FitOptions(), foreign_keyword)
    assert not hasattr(options_class(), foreign_keyword)


def test_stage_options_resolve_their_own_defaults():
    assert CalibrationOptions().coverage == "balanced"
    assert CalibrationOptions(head="clpc").coverage == "marginal"
    assert HeadOptions(checklist="points.toml", positive="melanoma").head == "checklist"


@pytest.mark.parametrize(
    ("keywords", "python_message", "cli_message"),
    [
        ({"false_alarms": 0.5}, "false_alarms=0.5 is out of range", "--false-alarms 0.5 is out of range"),
        ({"epochs": 1.5}, "epochs= must be of type int, not 1.5", "--epochs must be of type int, not 1.5"),
        ({"solver": "adam"}, "solver='adam' is invalid: choose from exact", "--solver adam is invalid"),
        ({"head": "checklist"}, "add positive=", "add --positive"),
        ({"sensitivity": 0.9}, "name them with positive=", "name them with --positive"),
        ({"reference": "r.csv"}, "add concept_training='sant'", "add --concept-training sant"),
        ({"folds": 3, "finetune": True}, "folds=3 cannot be used with finetune=True", "--folds 3 cannot be used"),
    ],
)
def test_invalid_option_is_named_in_the_syntax_of_the_caller(keywords, python_message, cli_message):
    with pytest.raises(InputError, match=python_message):
        FitOptions(**keywords)
    with use_flag_syntax(), pytest.raises(InputError, match=cli_message):
        FitOptions(**keywords)
