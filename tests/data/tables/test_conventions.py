"""Columns whose convention could be misread: groups, lists, negations, form status, boxes and repeated rows."""

import json

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from support.helpers import make_synthetic_table

from clearcbm import ConceptBottleneck, InputError, load, read_table
from clearcbm.data.recoding import classify_mention
from clearcbm.data.validation import check_cells, check_images

ROW_COUNT = 120
PATIENTS = np.arange(ROW_COUNT) // 4


def make_table(**columns):
    return make_synthetic_table(ROW_COUNT)[0].assign(**columns)


def test_group_id_on_first_row_only_suggests_fill_down():
    frame = make_table(group=[f"P{row // 4:02}" if row % 4 == 0 else "" for row in range(ROW_COUNT)])
    suggestions = read_table(frame, strict=False).diagnostics.suggested_keywords
    assert suggestions == {"fill_down": ("group",)}
    assert read_table(frame, **suggestions).groups.codes.tolist() == PATIENTS.tolist()
    assert read_table(frame, blank_unknown="group").groups.is_filled.sum() == 30
    assert read_table(frame.replace("", "NA"), unknown="NA", strict=False).diagnostics.suggested_keywords == suggestions


@pytest.mark.parametrize(
    ("ids", "cause"),
    [
        ([f"4.021{patient:02}E+15" for patient in PATIENTS], "rounded"),
        (4.021e15 + 1e10 * PATIENTS, "rounded"),
        (["P1", *(f"P{patient + 1:03}" for patient in PATIENTS[1:])], "holds both"),
        (["1", *(f"P-{patient + 1}" for patient in PATIENTS[1:])], "holds both"),
        (np.where(PATIENTS < 15, 0, PATIENTS), "holds '0' in 60 of 120 rows"),
        (["0"] * 30 + ["anonymous"] * 30 + list(range(1, 61)), "holds '0', 'anonymous' in 60"),
    ],
)
def test_rounded_inconsistent_or_placeholder_group_ids_are_ambiguous(ids, cause):
    with pytest.raises(InputError, match=cause):
        read_table(make_table(group=ids))
    assert read_table(make_table(group=ids), accept="group").groups.is_filled.all()


@pytest.mark.parametrize(
    "ids",
    [
        ["north"] * 72 + ["south"] * 30 + ["east"] * 18,
        ["north"] * 100 + ["south"] * 12 + ["east"] * 8,
        [9] * 12 + list(range(100, 208)),
        np.where(PATIENTS < 6, 123, PATIENTS),
        [f"{'AB'[patient % 2]}{patient // 2}" for patient in PATIENTS],
        [f"{patient // 12}-{patient % 12}" for patient in PATIENTS],
        [str(4021000000000000 + patient) for patient in PATIENTS],
    ],
)
def test_valid_group_ids_are_not_ambiguous(ids):
    assert len(read_table(make_table(group=ids)).groups.values) == len(set(ids))


def test_accepted_patient_id_is_not_saved(tmp_path):
    frame = make_table(group=["P017"] * 45 + [f"P{index}" for index in range(100, 175)])
    with pytest.raises(InputError, match=r"accept=\['group=P017'\]"):
        read_table(frame)
    dataset = read_table(frame, features=make_synthetic_table(ROW_COUNT)[1], accept="group=P017")
    ConceptBottleneck().fit(dataset).save(tmp_path / "model")
    assert [path.name for path in (tmp_path / "model").iterdir() if b"P017" in path.read_bytes()] == []


def test_evaluation_table_groups_are_checked(feature_model):
    frame, features = make_synthetic_table(ROW_COUNT, seed=7)
    frame["group"] = [f"Q{row}" if row % 4 == 0 else "" for row in range(ROW_COUNT)]
    model = feature_model.model
    with pytest.raises(InputError, match=r"fill_down=\['group'\].*\n.*key of the same name in its codebook"):
        model.evaluate(frame, features)
    assert model.evaluate(frame, features, codebook={"fill_down": ["group"]})["rows"] == ROW_COUNT


@pytest.mark.parametrize(
    "serialize",
    [
        repr,
        json.dumps,
        lambda items: repr(tuple(items)),
        lambda items: str(np.array(items)),
        lambda items: "{" + ",".join(items) + "}",
        lambda items: items[0] if len(items) == 1 else json.dumps({"choices": items}),
        lambda items: json.dumps(dict.fromkeys(items, True)),
        lambda items: json.dumps({"findings": dict.fromkeys(items, True)}),
    ],
)
def test_serialized_list_gives_one_concept_per_finding(serialize):
    names = np.array(["blue veil", "dots", "no pigment"])
    is_present = np.random.default_rng(0).random((ROW_COUNT, 3)) < 0.4
    dataset = read_table(
        make_table(tags=[serialize(names[row].tolist()) for row in is_present])[["image", "label", "tags"]]
    )
    assert dataset.schema.names == tuple(f"tags: {name}" for name in names)
    assert np.array_equal(dataset.annotations, is_present)


def test_intervals_are_categories_and_an_object_with_false_values_is_ambiguous():
    assert read_table(make_table(band=["[0, 5]", "[6, 9]"] * 60)).schema.names[-1] == "band"
    assert read_table(make_table(hue=["blue", "grey", "blue grey"] * 40)).schema.names[-1] == "hue"
    with pytest.raises(InputError, match="several findings in a cell"):
        read_table(make_table(tags=['{"ulcer": true, "crust": false}', '{"ulcer": false, "crust": true}'] * 60))


@pytest.mark.parametrize(
    "cells",
    [
        ["ulcer", "crust", "ulcer\\crust"],
        ["ulcer", "crust", "scar", "ulcer\ncrust", "ulcer\nscar", "crust\nscar"],
        ['{"ulcer": "true", "crust": "false"}', '{"ulcer": "false", "crust": "false"}'],
        ['[{"name": "ulcer", "value": "true"}]', '[{"name": "ulcer", "value": "false"}]'],
    ],
)
def test_uncertain_multi_value_cells_are_ambiguous(cells):
    with pytest.raises(InputError, match="several findings in a cell"):
        read_table(make_table(tags=np.resize(cells, ROW_COUNT)))


def test_numeric_code_list_gives_one_concept_per_code():
    dataset = read_table(make_table(tags=["1", "1;12", "2;12", "0"] * 30)[["image", "label", "tags"]])
    assert dataset.schema.names == ("tags: 1", "tags: 12", "tags: 2")
    assert dataset.annotations[:4].tolist() == [[1, 0, 0], [1, 1, 0], [0, 1, 1], [0, 0, 0]]


MENTIONS = {
    "asserted": [
        "spiculated margin",
        "spiculated margin without calcification",
        "non-calcified spiculated mass",
        "not circumscribed - spiculated&angular",
        "no halo, spiculated",
        "No halo. Spiculated margin",
        "no halo but spiculated",
        "spiculated, halo absent",
        "spiculated: yes",
    ],
    "negated": [
        "no evidence of spiculated margin",
        "without any spiculated margin",
        "non-spiculated",
        "spiculated: no",
        "spiculated=0",
        "spiculated: 0.0",
        "spiculated: Unchecked",
        "lacks spiculated margin",
        "smooth rather than spiculated",
        "spiculated (-)",
        "margin isn't spiculated",
        "spiculated (absent)",
        "spiculated margin not seen",
        "spiculated margin is absent.",
        "negative for spiculated margin",
        "no halo or spiculated margin",
        "no halo, spiculated margin or shadow",
    ],
    "ambiguous": [
        "possibly spiculated",
        "spiculated?",
        "spiculated vs lobulated",
        "no change in spiculated mass",
        "cannot exclude spiculated",
        "spiculated: unknown",
        "no mass with spiculated margin",
    ],
    None: ["circumscribed", "unspiculated"],
}


@pytest.mark.parametrize(("expected", "cells"), MENTIONS.items())
def test_mentions_are_classified(expected, cells):
    assert {cell: classify_mention(cell, ["spiculated"]) for cell in cells} == dict.fromkeys(cells, expected)


def test_check_lists_matched_cells_and_reports_ambiguous_mentions(cli, tmp_path):
    cells = ["spiculated margin", "no evidence of spiculated margin", "round, possibly spiculated"]
    make_table(margin=cells * 40).to_csv(tmp_path / "t.csv", index=False)
    np.save(tmp_path / "f.npy", make_synthetic_table(ROW_COUNT)[1])
    (tmp_path / "c.toml").write_text('[concepts.spiculated]\ncolumn = "margin"\ncontains = "spiculated"')
    command = ["check", tmp_path / "t.csv", "--features", tmp_path / "f.npy", "--codebook", tmp_path / "c.toml"]
    item = '"margin=round, possibly spiculated"'
    assert f"--unknown '{item}'" in cli(*command, status=2).out
    output = cli(*command, "--unknown", item).out
    assert "40  no (40), yes (40)" in output
    assert "yes: 'spiculated margin' (40)\n" in output
    assert "no (40), yes (80)" in cli(*command, "--accept", item).out


def test_wildcard_match_of_a_negation_is_ambiguous():
    frame = make_table(label=["melanoma in situ", "melanoma ruled out", "nevus"] * 40)
    with pytest.raises(InputError, match="'melanoma ruled out', which a wildcard maps to 'melanoma'"):
        read_table(frame, codebook={"classes": {"melanoma": ["melanoma*"]}})
    classes = {"other": ["melanoma ruled out", "nevus"], "melanoma": ["melanoma*"]}
    assert read_table(frame, codebook={"classes": classes}).label.value_counts.tolist() == [40, 80]


@pytest.mark.parametrize("cells", [["+1", "-1", "-1"], ["+1", "-1", ""]])
def test_plus_and_minus_one_are_boolean(cells):
    dataset = read_table(make_table(halo=cells * 40))
    assert dataset.schema.concepts[-1].is_boolean
    assert dataset.codes[:3, -1].tolist() == [1, 0, 0 if cells[2] else -1]


def test_checkboxes_of_an_incomplete_form_are_missing(tmp_path):
    source, features = make_synthetic_table(ROW_COUNT)
    is_read = np.arange(ROW_COUNT) % 3 > 0
    frame = source[["image", "label"]].assign(
        gross___1=1 * (source.dots == "yes"),
        gross_complete=2,
        finding___1=1 * (is_read & (source.veil == "yes")),
        reading_complete=2 * is_read,
    )
    suggestions = read_table(frame, strict=False).diagnostics.suggested_keywords
    assert suggestions == read_table(frame, concepts="finding___1", strict=False).diagnostics.suggested_keywords
    assert suggestions == {"unannotated": ("reading_complete=0",)}
    dataset = read_table(frame, features=features, **suggestions)
    assert dataset.schema.names == ("gross___1", "finding___1")
    assert np.array_equal(dataset.codes >= 0, np.column_stack([np.ones(ROW_COUNT), is_read]))
    assert (read_table(frame, ignore="reading_complete").codes >= 0).all()
    ConceptBottleneck().fit(dataset).save(tmp_path / "model")
    cases = load(tmp_path / "model").predict(frame, features, readings=True)
    assert ["finding___1" in case.edits for case in cases] == is_read.tolist()


def test_empty_form_status_is_ambiguous():
    frame = make_table(finding___1=[1, 0, 0] * 40, reading_complete=["2", "2", ""] * 40)
    suggestions = read_table(frame, strict=False).diagnostics.suggested_keywords
    assert suggestions == {"unannotated": ("reading_complete=",)}
    assert read_table(frame, **suggestions).codes[:3, -1].tolist() == [1, 0, -1]


def test_finding_with_a_status_suffix_is_a_concept():
    assert read_table(make_table(halo_complete=["yes", "no"] * 60)).schema.names[-1] == "halo_complete"


def test_boxes_with_size_column_names_are_ambiguous_and_convertible():
    frame = make_table(x=40, y=50, w=160, h=100)
    assert read_table(frame, region="{x} {y} {w} {h}", strict=False).diagnostics.suggested_keywords == {
        "region": ("xywh:{x} {y} {w} {h}",)
    }
    expected = {"xywh": (40, 50, 200, 150), "cxcywh": (-40, 0, 120, 100), "xyxy": (40, 50, 160, 100)}
    for prefix, corners in expected.items():
        assert read_table(frame, region=prefix + ":{x} {y} {w} {h}").images.sources[0].region == corners


def test_one_inverted_box_makes_the_column_ambiguous():
    frame = make_table(bbox=["[10, 10, 90, 90]"] * 119 + ["[200, 10, 90, 90]"])
    with pytest.raises(InputError, match=r"row 121 they cannot be corners.*region='xywh:\{bbox\}'"):
        read_table(frame, region="bbox")
    assert read_table(frame, region="xywh:{bbox}").images.region_cells[0] == "10 10 100 100"
    with pytest.raises(InputError, match="fractions"):
        read_table(make_table(bbox=["0.1 0.1 0.5 0.5"] * 119 + ["0.1 0.1 1.02 0.9"]), region="bbox")


def test_xywh_boxes_that_are_valid_as_corners_are_ambiguous(cli, tmp_path):
    rng = np.random.default_rng(0)
    frame = make_synthetic_table(30)[0]
    for name in frame.image:
        Image.fromarray(rng.integers(256, size=(100, 120), dtype=np.uint8)).save(tmp_path / name)
    origins, sizes = rng.integers(5, 30, (30, 2)), rng.integers(40, 70, (30, 2))

    def run_check(boxes, region="bbox", status=0):
        frame.assign(bbox=list(map(str, np.hstack(boxes).tolist()))).to_csv(tmp_path / "t.csv", index=False)
        return cli("check", tmp_path / "t.csv", "--region", region, status=status).out

    assert "--region 'xywh:{bbox}'" in run_check([origins, sizes], status=2)
    assert run_check([origins + 20, sizes - 20], status=2).count("may give a width and a height") == 1
    run_check([origins, sizes], "xywh:{bbox}")
    run_check([origins, sizes], "xyxy:{bbox}")
    run_check([origins, origins + sizes])
    run_check([origins, (120, 100) - origins])


def test_skip_unreadable_does_not_apply_if_many_boxes_are_out_of_bounds():
    dataset = read_table(make_table(bbox="10 10 90 90"), region="bbox")
    reason = 'the box "10 10 90 90" reaches outside the image'
    assert not check_images(dataset, dict.fromkeys(range(2), reason), skip_unreadable=True).errors
    assert "does not apply" in check_images(dataset, dict.fromkeys(range(30), reason), skip_unreadable=True).errors[0]


def get_errors(frame, **options):
    return check_cells(read_table(frame, **options).pool_readers()).errors


@pytest.mark.parametrize("seed", range(5))
def test_one_row_per_finding_is_rejected_and_one_row_per_reader_is_accepted(seed):
    rng = np.random.default_rng(seed)
    images = make_synthetic_table(ROW_COUNT, seed)[0]
    lesions = make_synthetic_table(ROW_COUNT, seed)[0].assign(
        image=[f"{index}.png" for index in rng.integers(80, size=ROW_COUNT)]
    )
    assert "their classes differ as if each row were one finding" in get_errors(lesions)[0]
    assert not get_errors(lesions, accept="image")

    findings = [rng.choice(["mass", "cyst", "scar", "halo"], rng.integers(1, 4), replace=False) for _ in images.index]
    long_format = images.assign(finding=findings).explode("finding", ignore_index=True)
    assert "their concepts differ" in get_errors(long_format)[0]
    assert "their concepts differ" in get_errors(pd.get_dummies(long_format, columns=["finding"]))[0]

    readers = pd.concat([images] * 3, ignore_index=True)
    for name in ("label", "veil", "dots", "streaks"):
        readers[name] = readers[name].mask(rng.random(len(readers)) < 0.25, rng.permutation(readers[name]))
    assert not get_errors(readers)


def test_one_row_per_finding_is_detected_from_three_images():
    findings = [["mass", "cyst"], ["scar", "mass"], ["cyst", "scar"], *[["mass"], ["cyst"], ["scar"]] * 3]
    frame = make_synthetic_table(12)[0].assign(finding=findings).explode("finding", ignore_index=True)
    assert "their concepts differ" in get_errors(frame)[0]
    assert "their concepts differ" in get_errors(pd.get_dummies(frame, columns=["finding"]))[0]


@pytest.mark.parametrize("seed", range(5))
def test_one_to_four_readers_with_moderate_agreement_are_pooled(seed):
    rng = np.random.default_rng(seed)
    images = make_synthetic_table(60, seed)[0]
    readers = images.loc[images.index.repeat(rng.integers(1, 5, 60))].reset_index(drop=True)
    for name in ("label", "veil", "dots", "streaks"):
        readers[name] = readers[name].mask(rng.random(len(readers)) < 0.35, rng.permutation(readers[name]))
    assert not get_errors(readers)


def test_reader_column_enables_pooling():
    frame = pd.concat(
        [make_table(_reader="a"), make_table(_reader="b", label=make_synthetic_table(ROW_COUNT, 1)[0].label)]
    )
    assert not get_errors(frame)
    assert get_errors(frame.drop(columns="_reader"))
