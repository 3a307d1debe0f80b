"""Importers of public data sets, on minimal synthetic releases."""

import json

import numpy as np
import pandas as pd
import pytest
from support.helpers import read_rows

import clearcbm as cc


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


@pytest.fixture
def import_release(cli, tmp_path):
    """Import from tmp_path/release, and check that every image of the table can be found."""

    def run_import(name, *flags):
        warnings = cli("import", name, tmp_path / "release", "--out", tmp_path / "out/cases.csv", *flags).err
        assert all(path.is_file() for path in cc.read_table(tmp_path / "out/cases.csv", strict=False).paths)
        return read_rows(tmp_path / "out/cases.csv"), warnings

    return run_import


@pytest.mark.parametrize("names_path", ["attributes.txt", "CUB_200_2011/attributes/attributes.txt"])
def test_cub_is_imported_per_image_and_by_majority(import_release, tmp_path, names_path):
    # Attribute 1 is not among the usual 112. Attribute 2 ties; 5 is absent twice, but once where it is not visible.
    votes = ["1 1 1 4 1.0", "1 2 1 4 1.0", "1 5 1 4 1.0", "2 1 0 4 1.0", "2 2 0 4 0 1.0", "2 5 0 1 1.0"]
    votes += [f"{image} {attribute} 0 4 1.0" for image in (3, 4, 5) for attribute in (1, 2, 5)]
    files = {
        "images.txt": "1 001.Auk/a.jpg\n2 001.Auk/b.jpg\n3 001.Auk/c.jpg\n4 002.Tern/d.jpg\n5 002.Tern/gone.jpg\n",
        "classes.txt": "1 001.Auk\n2 002.Tern\n",
        "image_class_labels.txt": "1 1\n2 1\n3 1\n4 2\n5 2\n",
        "train_test_split.txt": "1 1\n2 1\n3 0\n4 1\n5 0\n",
        "attributes/image_attribute_labels.txt": "\n".join(votes),
        **{
            f"images/{name}": ""
            for name in ("001.Auk/a.jpg", "001.Auk/b.jpg", "001.Auk/c.jpg", "002.Tern/d.jpg", "002.Tern/d_rgb.jpg")
        },
    }
    write_files(tmp_path / "release/CUB_200_2011", files)
    write_files(tmp_path / "release", {names_path: "1 bill::curved\n2 bill::dagger\n5 bill::hooked\n"})
    rows, warnings = import_release("cub")
    assert [list(row.values())[1:] for row in rows[:2]] == [
        ["Auk", "train", "1", "1", "1"],
        ["Auk", "train", "0", "0", "0"],
    ]
    assert len(rows) == 4 and "gone.jpg" in warnings
    rows, _ = import_release("cub", "--majority")
    assert list(rows[0])[3:] == ["bill::dagger", "bill::hooked"]
    assert [list(row.values())[2:] for row in rows[2:]] == [["test", "1", "1"], ["train", "0", "0"]]


def test_derm7pt_is_imported_with_grouped_values_and_official_splits(import_release, tmp_path):
    meta = pd.DataFrame(
        {
            "case_num": [1, 2, 3, 4, 5],
            "diagnosis": [
                "melanoma (in situ)",
                "reed or spitz nevus",
                "basal cell carcinoma",
                "melanosis",
                "seborrheic keratosis",
            ],
            "seven_point_score": 3,
            "pigment_network": "atypical",
            "streaks": "absent",
            "pigmentation": ["diffuse irregular", "localized regular", "absent", "absent", "absent"],
            "regression_structures": ["blue areas", "absent", "combinations", "absent", "absent"],
            "dots_and_globules": "regular",
            "blue_whitish_veil": "present",
            "vascular_structures": ["dotted", "within regression", "absent", "absent", "absent"],
            "clinic": "other.jpg",
            "derm": [f"FCl/Fcl00{i}.jpg" for i in range(5)],
        }
    )
    files = {"meta/meta.csv": meta.to_csv(index=False), **{f"images/FCL/Fcl00{i}.JPG": "" for i in range(5)}}
    files |= {
        f"meta/{name}_indexes.csv": f"indexes\n{indices}\n"
        for name, indices in (("train", "0\n3\n4"), ("valid", 2), ("test", 1))
    }
    write_files(tmp_path / "release/release_v0", files)
    rows, _ = import_release("derm7pt")
    assert [(row["label"], row["split"]) for row in rows] == [
        ("MEL", "train"),
        ("NEV", "test"),
        ("BCC", "val"),
        ("MISC", "train"),
        ("SK", "train"),
    ]
    assert list(rows[0].values())[3:] == [
        "atypical",
        "absent",
        "irregular",
        "present",
        "regular",
        "present",
        "irregular",
    ]
    assert (rows[1]["pigmentation"], rows[1]["vascular_structures"]) == ("regular", "regular")


def test_rival10_keeps_images_without_attributes(import_release, tmp_path):
    files = {
        "meta/wnid_to_class.json": json.dumps({"n01": "tabby"}),
        "meta/label_mappings.json": json.dumps({"tabby": ["cat", 3]}),
    }
    files |= {
        f"train/ordinary/{name}": ""
        for name in ("n01_1.JPEG", "n01_1_merged_mask.JPEG", "n01_1_attr_dict.pkl", "n01_2.JPEG")
    }
    write_files(tmp_path / "release", files)
    np.save(tmp_path / "release/train/ordinary/n01_1_attr_labels.npy", [np.arange(18) == 1, np.ones(18)])
    rows, warnings = import_release("rival10")
    assert [(row["label"], row["wings"], row["wheels"]) for row in rows] == [("cat", "1", "0"), ("cat", "", "")]
    assert "no test rows" in warnings


def test_fitzpatrick17k_is_joined_with_skincon(import_release, tmp_path):
    hashes = [f"h{i}" for i in range(64)]
    cases = pd.DataFrame({"md5hash": hashes, "fitzpatrick_scale": [-1, 2, 3, 4] * 16, "label": "psoriasis"})
    cases["three_partition_label"] = ["benign", "malignant"] * 32
    annotations = pd.DataFrame(
        {"ImageID": [f"{name}.jpg" for name in hashes[:61]], "Plaque": [0] * 5 + [1] * 56, "Wheal": 0}
    )
    annotations["Do not consider this image"] = [0] * 60 + [1]
    files = {"fitzpatrick17k.csv": cases.to_csv(index=False), "annotations_fitzpatrick17k.csv": annotations.to_csv()}
    write_files(tmp_path / "release", files | {f"images/{name}.jpg": "" for name in hashes[:63]})
    rows, warnings = import_release("fitzpatrick17k")
    assert len(rows) == 62 and "1 missing image" in warnings
    assert [list(rows[index].values())[1:] for index in (0, 61)] == [["benign", "", "0"], ["benign", "3", ""]]
    assert cc.read_table(tmp_path / "out/cases.csv").schema.names == ("Plaque",)
    assert "Wheal" in import_release("fitzpatrick17k", "--all-concepts")[0][0]


def write_fitzpatrick17k(directory, qc):
    hashes = [f"h{i}" for i in range(len(qc))]
    cases = pd.DataFrame({"md5hash": hashes, "fitzpatrick_scale": 2, "three_partition_label": "benign", "qc": qc})
    annotations = pd.DataFrame(
        {"ImageID": [f"{name}.jpg" for name in hashes], "Plaque": 0, "Do not consider this image": 0}
    )
    write_files(
        directory,
        {"fitzpatrick17k.csv": cases.to_csv(index=False), "annotations_fitzpatrick17k.csv": annotations.to_csv()},
    )


@pytest.mark.parametrize("table_directory", ["", "labels"])
@pytest.mark.parametrize("image_directory", ["", "data/finalfitz17k/", "labels/pictures/"])
def test_fitzpatrick17k_images_are_found_in_any_directory(import_release, tmp_path, table_directory, image_directory):
    write_fitzpatrick17k(tmp_path / "release" / table_directory, qc=["", "", ""])
    write_files(
        tmp_path / "release", {f"{image_directory}h0.jpg": "original", "a/h0.jpg": "small", "more/H1.JPG": "original"}
    )
    rows, warnings = import_release("fitzpatrick17k")
    assert [row["image"] for row in rows] == [f"../release/{image_directory}h0.jpg", "../release/more/H1.JPG"]
    assert "1 missing image of 3: h2.jpg" in warnings


def test_fitzpatrick17k_skips_mislabeled_rows(import_release, tmp_path):
    qc = ["1 Diagnostic", "2 Characteristic", "3 Wrongly labelled", "4 Other", "5 Potentially", ""]
    qc.append("3 Wrongly labelled")
    write_fitzpatrick17k(tmp_path / "release", qc)
    write_files(tmp_path / "release", {f"h{i}.jpg": "" for i in range(len(qc))})
    rows, warnings = import_release("fitzpatrick17k")
    assert [row["image"] for row in rows] == [f"../release/h{i}.jpg" for i in (0, 1, 3, 4, 5)]
    assert "Skipped 2 rows that the qc column marks as wrongly labelled" in warnings


def test_wbcatt_is_imported_without_overwriting_its_release(cli, import_release, tmp_path):
    text = "img_name,label,cell_size,path\na.jpg,Monocyte,big,PBC_dataset_normal_DIB/monocyte/a.jpg\n"
    write_files(tmp_path / "release", {"pbc_attr_v1_train.csv": text, "PBC_dataset_normal_DIB/monocyte/a.jpg": ""})
    rows, warnings = import_release("wbcatt")
    assert list(rows[0].items())[1:] == [("label", "Monocyte"), ("split", "train"), ("cell_size", "big")]
    assert "pbc_attr_v1_val.csv is missing" in warnings
    source = tmp_path / "release/pbc_attr_v1_train.csv"
    assert "also an input" in cli("import", "wbcatt", tmp_path / "release", "--out", source, status=2).err
    assert "meta/meta.csv" in cli("import", "derm7pt", tmp_path / "release", "--out", tmp_path / "t.csv", status=2).err
