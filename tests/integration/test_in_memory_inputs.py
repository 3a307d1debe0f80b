"""In-memory images, torch Datasets and tensors, through the public interface."""

import gc
import io
import pickle
import weakref
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from support.helpers import make_class_scores, make_synthetic_table, run_python
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset, TensorDataset

import clearcbm as cc
from clearcbm.data.datasets.synthetic import draw_lesion
from clearcbm.data.images.decoding import Decoder

pytestmark = pytest.mark.full

ROW_COUNT = 90
CONCEPT_NAMES = ["blue_veil", "dark_dots"]
CLASS_NAMES = ["benign", "malignant"]
FLOAT_DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def to_tensor(pixels, dtype=torch.float32):
    """Convert (..., height, width, 3) uint8 as torchvision's ToTensor does."""
    return (torch.tensor(pixels).movedim(-1, -3) / 255).to(dtype)


def get_scores(cases):
    assert [case.error for case in cases] == [None] * len(cases)
    return np.array([case.scores for case in cases])


def set_images(frame, images, column="image"):
    cells = np.empty(len(frame), dtype=object)
    for index, image in enumerate(images):
        cells[index] = image
    return frame.assign(**{column: cells})


class LesionDataset(torch.utils.data.Dataset):
    """Creates a new tensor on each read, and records the reads."""

    concept_names = CONCEPT_NAMES
    classes = CLASS_NAMES

    def __init__(self, lesions, transform_item=lambda *item: item):
        self.lesions = lesions
        self.transform_item = transform_item
        self.image_references = []

    def __len__(self):
        return ROW_COUNT

    def __getitem__(self, index):
        image = to_tensor(self.lesions.pixels[index]).contiguous()
        self.image_references.append(weakref.ref(image))
        return self.transform_item(image, torch.tensor(self.lesions.concepts[index]), int(self.lesions.labels[index]))


@pytest.fixture(scope="module")
def lesions(tmp_path_factory, backbone):
    """Synthetic images as arrays and as PNG files, and a reference model that was fitted on the files."""
    directory = tmp_path_factory.mktemp("lesions")
    rng = np.random.default_rng(0)
    labels = np.arange(ROW_COUNT) % 2
    is_present = rng.random((ROW_COUNT, 2)) < 0.15 + 0.7 * labels[:, None]
    images = [draw_lesion("tan", set(np.array(CONCEPT_NAMES)[row]), rng).resize((56, 40)) for row in is_present]
    paths = [directory / f"{index}.png" for index in range(ROW_COUNT)]
    for image, path in zip(images, paths, strict=True):
        image.save(path)
    concepts = np.where(rng.random(is_present.shape) < 0.2, np.nan, is_present).astype(np.float32)
    frame = pd.DataFrame(concepts, columns=CONCEPT_NAMES).assign(image=paths, label=np.array(CLASS_NAMES)[labels])
    model = cc.ConceptBottleneck(backbone=backbone).fit(frame)
    return SimpleNamespace(
        pixels=np.stack(images),
        concepts=concepts,
        labels=labels,
        paths=paths,
        frame=frame,
        model=model,
        scores=get_scores(model.predict(paths)),
    )


@pytest.fixture
def decoded_images(monkeypatch):
    """The sources that are decoded, which are those that miss the embedding cache."""
    sources = []
    decode = Decoder.decode_with_fingerprint
    monkeypatch.setattr(
        Decoder, "decode_with_fingerprint", lambda decoder, source: sources.append(source) or decode(decoder, source)
    )
    return sources


def assert_equals_reference(model, lesions):
    assert model.evaluation == lesions.model.evaluation
    assert np.array_equal(get_scores(model.predict(lesions.paths)), lesions.scores)


IMAGE_CONVERTERS = {
    "PIL images": Image.fromarray,
    "uint8 arrays": lambda pixels: pixels,
    "float arrays to 255": lambda pixels: pixels.astype(np.float32),
    "uint8 tensors": lambda pixels: torch.tensor(pixels).permute(2, 0, 1),
    "bfloat16 tensors with gradients": lambda pixels: to_tensor(pixels, torch.bfloat16).requires_grad_(),
}


@pytest.mark.parametrize("name", IMAGE_CONVERTERS)
def test_a_frame_of_in_memory_images_gives_the_same_model_as_files(lesions, backbone, name):
    frame = set_images(lesions.frame, map(IMAGE_CONVERTERS[name], lesions.pixels))
    model = cc.ConceptBottleneck(backbone=backbone).fit(frame)
    assert_equals_reference(model, lesions)
    assert np.array_equal(get_scores(model.predict(frame)), lesions.scores)


def test_a_frame_can_mix_paths_opened_images_and_missing_cells(lesions):
    images = [lesions.paths[0], Image.open(lesions.paths[1]), None, to_tensor(lesions.pixels[3])]
    cases = lesions.model.predict(set_images(lesions.frame[:4], images), keep="label")
    assert np.array_equal(get_scores([cases[index] for index in (0, 1, 3)]), lesions.scores[[0, 1, 3]])
    assert cases[2].error
    assert (cases[1].image, cases[1].kept) == ("<image in row 3>", {"label": "malignant"})
    assert cases[3].heat_maps().keys() == set(CONCEPT_NAMES)


def test_in_memory_training_images_are_recognized_by_a_model_of_files(lesions):
    frame = set_images(lesions.frame, map(to_tensor, lesions.pixels))
    assert lesions.model.evaluate(frame) == lesions.model.evaluate(lesions.frame)
    assert lesions.model.evaluate(frame)["rows"] == lesions.model.evaluation["rows"] == 18
    mirrored_frame = set_images(lesions.frame, [image.flip(-1) for image in frame.image])
    with pytest.raises(cc.InputError, match="used in training"):
        lesions.model.calibrate(mirrored_frame)
    suggestions = lesions.model.suggest(frame).annotate
    expected_suggestions = lesions.model.suggest(lesions.frame).annotate
    assert suggestions and [row["index"] for row in suggestions] == [row["index"] for row in expected_suggestions]


def test_in_memory_images_calibrate_as_files_do(lesions, backbone):
    frame = lesions.frame.assign(split=np.repeat(["train", "val", "test"], 30))
    model = cc.ConceptBottleneck(backbone=backbone).fit(frame[:60])
    new_frame = frame[60:].drop(columns="split")
    expected_cases = model.calibrate(new_frame).predict(lesions.paths)
    for new_data in (set_images(new_frame, lesions.pixels[60:]), Subset(LesionDataset(lesions), range(60, 90))):
        cases = model.calibrate(new_data).predict(lesions.paths)
        assert [case.to_dict() for case in cases] == [case.to_dict() for case in expected_cases]


def test_duplicates_are_excluded_and_rows_of_one_object_are_pooled(lesions, backbone, caplog):
    images = [Image.open(io.BytesIO(path.read_bytes())) for path in lesions.paths]
    images[89] = lesions.pixels[1].copy()
    frame = set_images(lesions.frame, images).assign(split=np.repeat(["train", "val", "test"], 30))
    model = cc.ConceptBottleneck(backbone=backbone).fit(pd.concat([frame, frame[:30]]))
    assert model.evaluation["rows"] == 29
    assert "will not calibrate or score the model: row 91" in caplog.text
    assert "pooled: 30 such images" in caplog.text


def test_embeddings_of_a_frame_are_cached_by_content(lesions, decoded_images):
    pixels = 255 - lesions.pixels[:6]
    frame = set_images(lesions.frame[:6], pixels)
    embeddings = lesions.model.embed(frame)
    assert len(decoded_images) == 6
    assert np.array_equal(lesions.model.embed(set_images(frame, pixels.copy())), embeddings)
    assert len(decoded_images) == 6
    pixels[0] //= 2  # in place, so the frame's cell is the same object
    assert (lesions.model.embed(frame) != embeddings).any(axis=1).tolist() == [True] + [False] * 5
    assert len(decoded_images) == 7


def test_images_that_differ_only_in_palette_or_orientation_have_separate_cache_entries(lesions):
    original = Image.fromarray(lesions.pixels[0]).quantize(8)
    recolored, rotated = original.copy(), original.copy()
    recolored.putpalette(original.getpalette()[::-1])
    rotated.getexif()[0x0112] = 3
    images = [original, recolored, rotated]
    for image in images:
        assert np.array_equal(lesions.model.embed(set_images(lesions.frame[:1], [image])), lesions.model.embed([image]))
    assert len(np.unique(lesions.model.embed(images), axis=0)) == 3


def test_in_memory_masks_and_boxes_select_the_same_regions(lesions, backbone):
    mask = np.zeros((40, 56), dtype=bool)
    mask[8:32, 14:42] = True
    frame = set_images(lesions.frame, lesions.pixels)
    frame = set_images(frame, [torch.tensor(mask)[None] for _ in range(ROW_COUNT)], column="mask")
    model = cc.ConceptBottleneck(backbone=backbone).fit(cc.read_table(frame, region="mask"))
    expected_scores = get_scores(model.predict(lesions.paths[0], region=(14, 8, 42, 32)))
    assert np.array_equal(get_scores(model.predict(frame[:1])), expected_scores)
    for region in (torch.tensor([14, 8, 42, 32]), torch.tensor(mask)[None]):
        assert np.array_equal(get_scores(model.predict(to_tensor(lesions.pixels[0]), region=region)), expected_scores)


def test_a_frame_of_normalized_tensors_is_rejected_with_the_cause(lesions, backbone):
    frame = set_images(lesions.frame, (to_tensor(lesions.pixels) - 0.7) / 0.25)
    with pytest.raises(cc.InputError, match=r"(?s)90 images cannot be read.*row 2: .*without a Normalize") as error:
        cc.ConceptBottleneck(backbone=backbone).fit(frame)
    assert "Paths start from" not in str(error.value)


def test_a_torch_dataset_gives_the_same_model_as_files_and_is_read_lazily(lesions, backbone, decoded_images):
    dataset = LesionDataset(lesions)
    table = cc.read_table(dataset)
    gc.collect()
    assert [reference() for reference in dataset.image_references] == [None] * len(dataset.image_references)
    assert (table.classes, table.schema.names) == (tuple(CLASS_NAMES), tuple(CONCEPT_NAMES))
    assert np.array_equal(table.annotations, lesions.concepts, equal_nan=True)

    dataset.image_references.clear()
    model = cc.ConceptBottleneck(backbone=backbone).fit(dataset)
    assert len(dataset.image_references) < 3 * ROW_COUNT
    assert_equals_reference(model, lesions)
    decoded_images.clear()
    assert model.evaluate(dataset)["rows"] == 18
    assert decoded_images == []
    assert all(row["image"] == f"<item {row['index']}>" for row in model.suggest(dataset).annotate)
    assert np.array_equal(get_scores(model.predict(dataset)), lesions.scores)
    assert np.array_equal(get_scores(model.predict(TensorDataset(to_tensor(lesions.pixels)))), lesions.scores)
    first_case = model.predict(dataset, readings=True)[0]
    assert first_case.to_dict()["concepts"] == model.predict(lesions.frame, readings=True)[0].to_dict()["concepts"]
    assert np.array_equal(get_scores(pickle.loads(pickle.dumps(model)).predict(lesions.paths)), lesions.scores)


def test_cross_validation_and_fine_tuning_give_the_same_results_as_with_files(lesions, backbone, tmp_path):
    def fit_model(data, **options):
        return cc.ConceptBottleneck(backbone=backbone, **options).fit(data)

    model = cc.ConceptBottleneck(backbone=backbone, folds=3).fit(LesionDataset(lesions), predictions=tmp_path / "p.csv")
    assert model.evaluation == fit_model(lesions.frame, folds=3).evaluation
    assert pd.read_csv(tmp_path / "p.csv").image[1] == "<item 1>"

    # The dataset goes first: a later fit of the same pixels reuses its checkpoint.
    options = {"finetune": True, "epochs": 1, "finetune_blocks": 1}
    scores = get_scores(fit_model(LesionDataset(lesions), **options).predict(lesions.paths))
    assert not np.array_equal(scores, lesions.scores)
    assert np.array_equal(scores, get_scores(fit_model(lesions.frame, **options).predict(lesions.paths)))


def test_dask_workers_embed_in_memory_images(lesions, scheduler, tmp_path, monkeypatch):
    monkeypatch.setenv("CLEARCBM_CACHE", str(tmp_path / "cache"))
    table = cc.read_table(Subset(LesionDataset(lesions), range(8)))
    for inputs in (table, to_tensor(lesions.pixels[:8])):
        assert np.array_equal(get_scores(lesions.model.predict(inputs, scheduler=scheduler[0])), lesions.scores[:8])


def test_a_dataset_without_names_has_numbered_concepts_and_classes(lesions):
    labels = torch.tensor([1.0, 0, np.nan, -1, -100, 10])
    concepts = torch.tensor([[1, 1, 0.25], [0, np.nan, 0.5], [np.nan, 1, 1]] * 2, dtype=torch.bfloat16)
    table = cc.read_table(TensorDataset(to_tensor(lesions.pixels[:6]), concepts, labels))
    assert table.schema.names == ("concept_0", "concept_1", "concept_2")
    assert table.label.cells() == ["1", "0", "", "", "", "10"]
    assert np.array_equal(table.annotations, concepts.float(), equal_nan=True)
    assert table.paths == [None] * 6


def test_names_are_found_through_wrappers_and_must_agree(lesions):
    dataset = LesionDataset(lesions)
    table = cc.read_table(ConcatDataset([Subset(dataset, [0, 1]), Subset(dataset, [3])]))
    assert (table.label.cells(), table.schema.names) == (["benign", "malignant", "malignant"], tuple(CONCEPT_NAMES))
    reordered_dataset = LesionDataset(lesions)
    reordered_dataset.classes = CLASS_NAMES[::-1]
    with pytest.raises(cc.InputError, match="attribute classes differs"):
        cc.read_table(dataset + reordered_dataset)


def test_an_iterable_dataset_with_dict_concepts_has_groups_splits_and_covariates(lesions):
    class RecordDataset(IterableDataset):
        def __iter__(self):
            for index in range(12):
                concepts = {"border": ["smooth", "ragged", "faint"][index % 3], "veil": torch.tensor(index % 2)}
                roles = {"group": f"p{index // 2}", "split": "train" if index < 8 else "test", "age": 30 + index}
                yield lesions.pixels[index].transpose(2, 0, 1), concepts | roles, CLASS_NAMES[index % 2]

    table = cc.read_table(RecordDataset(), given="age")
    assert table.schema.score_names == ("border=faint", "border=ragged", "border=smooth", "veil")
    assert (len(table.groups.values), table.splits.tolist()) == (6, [0] * 8 + [2] * 4)
    assert [covariate.name for covariate in table.covariates] == ["age"]
    assert np.array_equal(get_scores(lesions.model.predict(table)), lesions.scores[:12])


@pytest.mark.parametrize(
    ("transform_item", "message"),
    [
        (lambda image, concepts, label: (image, label), r"item 0: expected a tuple \(image, concepts, label\)"),
        (lambda image, concepts, label: {"image": image}, "item 0: .* not a dict"),
        (lambda image, concepts, label: (image, label, concepts), r"item 0: .* shape \(concept_count,\)"),
        (lambda image, concepts, label: (image[None], concepts, label), r"item 0: .*\(1, 3, 40, 56\)"),
        (lambda image, concepts, label: (image, concepts[: 2 - label], label), "item 1: .* has length 1"),
        (lambda image, concepts, label: (image, concepts, torch.eye(2)[label]), "item 0: .* take its argmax"),
        (lambda image, concepts, label: (image, concepts, label + 1), "item 1: the label is 2"),
        (lambda image, concepts, label: (image, concepts, 0.5), "item 0: .* not 0.5"),
        (lambda image, concepts, label: (image, concepts.nan_to_num(-1), label), "Use NaN for a missing concept"),
        (lambda image, concepts, label: ((image - 0.7) / 0.25, concepts, label), "item 0: .* without a Normalize"),
        (lambda image, concepts, label: (image * torch.rand(1), concepts, label), "item 0: .* random augmentation"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_invalid_item_is_rejected_with_its_index(lesions, backbone, transform_item, message):
    with pytest.raises(cc.InputError, match=message):
        cc.ConceptBottleneck(backbone=backbone).fit(LesionDataset(lesions, transform_item))


def test_an_image_that_changes_after_the_first_read_is_not_embedded(lesions):
    dataset = LesionDataset(lesions)
    table = cc.read_table(Subset(dataset, [0, 1]))
    dataset.transform_item = lambda image, concepts, label: (image.flip(-1) if label else image, concepts, label)
    unchanged_case, changed_case = lesions.model.predict(table)
    assert unchanged_case.error is None and "random augmentation" in changed_case.error


def test_a_data_loader_and_an_empty_dataset_are_rejected(lesions):
    for method in (cc.ConceptBottleneck().fit, lesions.model.predict):
        with pytest.raises(cc.InputError, match=r"pass loader\.dataset"):
            method(DataLoader(LesionDataset(lesions)))
    with pytest.raises(cc.InputError, match="has no items"):
        cc.read_table(Subset(LesionDataset(lesions), []))


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
def test_a_tensor_gives_the_same_prediction_as_its_file(lesions, dtype):
    batch = to_tensor(lesions.pixels[:3], dtype).requires_grad_()
    assert np.array_equal(get_scores(lesions.model.predict(batch)), lesions.scores[:3])
    assert np.array_equal(get_scores(lesions.model.predict(batch[0])), lesions.scores[:1])
    assert np.array_equal(get_scores(lesions.model.predict(list(batch))), lesions.scores[:3])
    assert np.array_equal(lesions.model.embed(batch), lesions.model.embed(lesions.paths[:3]))


def test_grayscale_channels_last_and_ambiguous_tensors(lesions):
    gray_pixels = lesions.pixels[:5, ..., :1]
    expected_scores = get_scores(lesions.model.predict(gray_pixels))
    assert np.array_equal(get_scores(lesions.model.predict(to_tensor(gray_pixels))), expected_scores)
    assert np.array_equal(get_scores(lesions.model.predict(to_tensor(gray_pixels)[0])), expected_scores[:1])
    assert np.array_equal(get_scores(lesions.model.predict(torch.tensor(lesions.pixels[0]))), lesions.scores[:1])
    with pytest.raises(cc.InputError, match=r"\(3, H, W\) or \(N, 3, H, W\), not \(5, 40, 56\)"):
        lesions.model.predict(to_tensor(gray_pixels)[:, 0])
    assert "without a Normalize" in lesions.model.predict(to_tensor(lesions.pixels[0]) - 0.9)[0].error


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
def test_a_tensor_of_features_equals_its_array(dtype):
    frame, features = make_synthetic_table(150)
    tensor = torch.tensor(features).to(dtype).requires_grad_()
    array = tensor.detach().float().numpy()
    model = cc.ConceptBottleneck().fit(frame, features=tensor)
    expected_scores = get_scores(cc.ConceptBottleneck().fit(frame, features=array).predict(features=array))
    assert np.array_equal(get_scores(model.predict(features=tensor)), expected_scores)
    assert model.evaluate(frame, features=tensor)["rows"] == 30


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
def test_the_prototype_classifier_accepts_tensors(dtype):
    def run_classifier(scores, labels):
        classifier = cc.PrototypeClassifier().fit(scores[:200], labels[:200], concepts=scores[:200].round())
        classifier.conformalize(scores[200:], labels[200:], groups=labels[200:] * 1000 + labels[:200], confidence=0.5)
        methods = (classifier.predict, classifier.predict_proba, classifier.predict_set)
        outputs = [method(scores).tolist() for method in methods]
        return outputs, classifier.score(scores, labels), classifier.explain(scores[0]).distance

    scores, labels = make_class_scores()
    tensor = torch.tensor(scores).to(dtype).requires_grad_()
    array = (tensor.float() if dtype == torch.bfloat16 else tensor).detach().numpy()
    assert run_classifier(tensor, torch.tensor(labels)) == run_classifier(array, labels)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_tensors_on_a_gpu_are_copied_to_the_host(lesions, feature_model):
    assert np.array_equal(get_scores(lesions.model.predict(to_tensor(lesions.pixels[:3]).cuda())), lesions.scores[:3])
    cases = feature_model.model.predict(features=torch.tensor(feature_model.features).cuda())
    assert np.array_equal(get_scores(cases), get_scores(feature_model.model.predict(features=feature_model.features)))


def test_arrays_and_pil_images_do_not_import_torch(lesions, tmp_path):
    lesions.model.save(tmp_path / "model")
    code = """import sys, numpy, pandas, PIL.Image, clearcbm
image = PIL.Image.open(sys.argv[2])
frame = pandas.DataFrame({"image": [image, numpy.asarray(image)], "label": ["a", "b"], "veil": [0, 1]})
cases = clearcbm.load(sys.argv[1], device="cpu").predict(clearcbm.read_table(frame))
print([case.error for case in cases], "torch" in sys.modules)"""
    assert run_python(code, tmp_path / "model", lesions.paths[0]).strip() == "[None, None] False"
