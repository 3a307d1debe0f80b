"""Reading the yes/no labels of a multilabel task."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import clearcbm as cc
from clearcbm.data.labels import build_label_column, compute_label_strata
from clearcbm.data.splits import assign_folds
from clearcbm.data.tables.codebook_draft import draft_codebook

NAMES = ["Effusion", "Pleural Effusion", "Mass"]  # one name contains another
LABEL_MATRICES = st.lists(st.lists(st.booleans(), min_size=3, max_size=3), max_size=12)


def build_frame(**columns):
    row_count = len(next(iter(columns.values())))
    veil = (["yes", "no"] * row_count)[:row_count]
    return pd.DataFrame({"image": [f"{index}.jpg" for index in range(row_count)], "veil": veil, **columns})


def read_labels(frame, **options):
    dataset = cc.read_table(frame, **{"task": "multilabel"} | options)
    return {label.name: label.codes.tolist() for label in dataset.targets}


@given(
    LABEL_MATRICES,
    st.sampled_from(["|", " | ", ";", ", "]),
    st.sampled_from(["No Finding", "none", "Negative", "healthy"]),
)
def test_lists_and_columns_give_the_same_labels(rows, delimiter, no_finding):
    matrix = np.array([[True] * 3, [False] * 3, *rows])
    expected = dict(zip(NAMES, matrix.T.astype(int).tolist(), strict=True))
    cells = [delimiter.join(np.array(NAMES)[row]) or no_finding for row in matrix]
    assert read_labels(build_frame(label=cells)) == expected
    assert read_labels(build_frame(label=[str(np.array(NAMES)[row].tolist()) for row in matrix])) == expected
    assert read_labels(build_frame(**dict(zip(NAMES, matrix.T, strict=True))), label=NAMES) == expected


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["calcified|non-calcified", "calcified", "none"], {"calcified": [1, 1, 0], "non-calcified": [1, 0, 0]}),
        (["stable", "unstable", "normal"], {"stable": [1, 0, 0], "unstable": [0, 1, 0]}),
        (["healthy", "unhealthy"], {"unhealthy": [0, 1]}),
        (["mass|no effusion", "effusion", "none"], {"effusion": [0, 1, 0], "mass": [1, 0, 0]}),
    ],
)
def test_antonym_beside_other_items_is_a_label(cells, expected):
    assert read_labels(build_frame(label=cells)) == expected


def test_empty_cell_is_unknown_where_the_column_can_say_no():
    assert read_labels(build_frame(a=["Yes", "no", ""], b=[1.0, None, 0.0]), label="a,b") == {
        "a": [1, 0, -1],
        "b": [1, -1, 0],
    }
    assert read_labels(build_frame(label=["A|B", "No Finding", ""])) == {"A": [1, 0, -1], "B": [1, 0, -1]}


@pytest.mark.parametrize("cells", [["A|B", "B", ""], ["1", "1", ""], ["x", "x", ""]])
def test_empty_cell_needs_a_declared_meaning_where_no_cell_says_no(cells):
    frame = build_frame(label=cells)
    with pytest.raises(cc.InputError, match=r"no or unknown.*\n.*blank_absent=\['label'\]"):
        read_labels(frame)
    assert {codes[-1] for codes in read_labels(frame, blank_absent="label").values()} == {0}
    assert {codes[-1] for codes in read_labels(frame, blank_unknown="label").values()} == {-1}


def test_chexpert_convention_needs_a_meaning_for_minus_one_and_for_empty():
    frame = build_frame(edema=[1.0, 0.0, -1.0, None], mass=[None, -1.0, 1.0, 0.0])
    with pytest.raises(cc.InputError, match=r"'edema', 'mass' hold '-1'(?s:.*)'edema', 'mass' hold empty cells"):
        read_labels(frame, label="edema,mass")
    options = {"label": "edema,mass", "unknown": "-1", "blank_absent": "edema,mass"}
    assert read_labels(frame, **options) == {"edema": [1, 0, -1, 0], "mass": [0, -1, 1, 0]}
    codebook = {"labels": {"edema": {"values": {"yes": [1, -1], "no": [0]}}, "mass": {}}}
    assert read_labels(frame, **options, codebook=codebook)["edema"] == [1, 0, 1, 0]


def test_two_valued_column_is_yes_for_the_value_that_the_other_negates_or_that_is_named():
    frame = build_frame(
        label=["no appendicitis", "appendicitis"],
        _severity=["complicated", "uncomplicated"],
        _management=["conservative", "surgical"],
    )
    with pytest.raises(cc.InputError, match=r"which value means yes in '_management' \(conservative, surgical\)"):
        read_labels(frame, label="label,_severity,_management")
    expected = {"appendicitis": [0, 1], "complicated": [1, 0], "surgical": [0, 1]}
    assert read_labels(frame, label="label,_severity,_management=Surgical") == expected


def test_labels_with_the_same_yes_value_are_named_by_their_columns():
    frame = build_frame(liver=["abnormal", "normal"], spleen=["normal", "abnormal"])
    assert read_labels(frame, label="liver,spleen") == {"liver=abnormal": [1, 0], "spleen=abnormal": [0, 1]}


def test_codebook_declares_labels_and_survives_a_draft(tmp_path):
    frame = build_frame(report=["effusion, no mass", "mass", "no effusion"], plan=["op", "watch", "op"])
    labels = {
        "effusion": {"column": "report", "contains": "effusion"},
        "surgery": {"column": "plan", "values": {"yes": "op", "no": "watch"}},
    }
    codebook = {"task": "multilabel", "labels": labels}
    expected = {"effusion": [1, 0, 0], "surgery": [1, 0, 1]}
    assert read_labels(frame, codebook=codebook, task=None) == expected
    (path := tmp_path / "draft.toml").write_text(draft_codebook(frame, {"codebook": codebook}))
    assert read_labels(frame, codebook=path, task=None) == expected


def test_readers_vote_on_each_label():
    frame = build_frame(a=[1, 1, 0, 0], b=[0, 1, None, 1]).assign(image=["1.jpg"] * 3 + ["2.jpg"])
    dataset = cc.read_table(frame, label="a,b", task="multilabel").pool_readers()
    assert [label.codes.tolist() for label in dataset.targets] == [[1, 1, 1, 0], [-1, -1, -1, 1]]


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"a": [1, 1], "b": [1, 0]}, {"label": "a,b", "task": None}, "pass task='multilabel'"),
        ({"label": ["A|B", "A", "B"]}, {"task": None}, "pass task='multilabel'"),
        ({"a": ["1", "0", "maybe"]}, {"label": "a"}, "'maybe', which is not known to mean yes or no"),
        ({"label": ["A|B", "NA", "none"]}, {}, "holds 'NA'. If that means uncertain or missing"),
        (
            {"label": ["mass|hernia", "mass & hernia", "mass"]},
            {},
            "'mass & hernia' in column 'label' seems to be several",
        ),
        ({"a": ["u", "v"]}, {"label": "a=w"}, "no value 'w'. Choose from u, v"),
        ({"a": [1, 0]}, {"label": "a,b"}, "no column 'b'"),
        ({"a": [1, 0]}, {}, "no column 'label'"),
        ({"label": [f"finding {index}" for index in range(101)]}, {}, "101 labels, over the limit of 100"),
        ({"a": [1, 0]}, {"codebook": {"labels": ["a"]}, "task": None}, "add task='multilabel'"),
        ({"a": [1, 0]}, {"codebook": {"labels": {"a": {"values": ["low", "high"]}}}}, "labels.a must be yes or no"),
        ({"label": ["A|B"]}, {"codebook": {"classes": ["A"]}}, r"\[classes\] in a codebook gives each case one"),
    ],
)
def test_unclear_labels_are_rejected_with_the_fix(columns, options, message):
    with pytest.raises(cc.InputError, match=message):
        read_labels(build_frame(**columns), **options)


@given(st.integers(0, 1000))
def test_rarest_label_reaches_every_fold_and_groups_stay_whole(seed):
    rng = np.random.default_rng(seed)
    groups = np.arange(400) // 2
    rare = np.isin(groups, rng.choice(200, 5, replace=False))
    codes = [*(rng.choice([-1, 0, 1], 400, p=[0.3, 0.4, 0.3]) for _ in range(4)), rare.astype(int)]
    strata = compute_label_strata([build_label_column(str(index), column) for index, column in enumerate(codes)])
    folds = assign_folds(groups, strata.codes, 5, seed)
    assert np.bincount(folds[rare]).tolist() == [2] * 5
    assert np.array_equal(folds[::2], folds[1::2])
