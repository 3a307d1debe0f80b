"""`ConceptBottleneck`, the public facade over the other modules of this package.

Loading a model imports this module, so each method imports the heavy modules that it needs.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from clearcbm.api.case import Case
from clearcbm.api.evaluation_result import Evaluation
from clearcbm.api.predictions import Predictions, embed_inputs, predict_images, predict_single_case, stream_predictions
from clearcbm.api.state import ModelState
from clearcbm.calibration.model import CalibratedModel
from clearcbm.data.features import FeatureSource
from clearcbm.models.head_registry import HEADS
from clearcbm.models.options import FitOptions
from clearcbm.reporting.model.overview import format_model_overview
from clearcbm.reporting.model.rules import DEFAULT_MAX_LINES, Rules, build_rules
from clearcbm.utils.array_api import is_torch_module
from clearcbm.utils.errors import InputError, format_list

if TYPE_CHECKING:
    from torch import nn

    from clearcbm.api.evaluation import ComparatorSource
    from clearcbm.api.tables import Table
    from clearcbm.data.codebook import CodebookSource
    from clearcbm.data.dataset import Dataset
    from clearcbm.encoders.embedder import Embedder
    from clearcbm.reporting.discovery import Discovery
    from clearcbm.reporting.suggestions import Suggestions
    from clearcbm.utils.arrays import FloatArray

# The parameters that select how a model runs. Changing any other one invalidates a fit.
RUNTIME_PARAMS = ("device", "precision", "skip_unreadable", "scheduler")


class ConceptBottleneck:
    """An image classifier that predicts concepts, then the class from the concepts, with conformal prediction sets.

    Each keyword is also a flag of `clearcbm fit`, and is validated at once. To name a table's columns, use
    `read_table`. `sklearn.base.clone` returns an unfitted copy.

    Parameters
    ----------
    features : array of shape (rows, embedding_dim), str or Path, optional
        Embeddings, or a .npy file of them, that replace the images of the table passed to `fit`.
    scheduler : str, optional
        The address of a Dask scheduler whose workers embed the images in `fit`.
    task : "multiclass", "ordinal" or "multilabel"
        What the labels are: one class for a case, an ordered grade, or several yes/no labels. With the default, the
        task of a table from `read_table` applies.
    order : str or list of str, optional
        An ordinal label's grades, from the lowest to the highest. By default, the order is numeric.
    head : "weighted", "clpc", "logistic", "mlp" or "checklist"
        The classifier over the concept scores. A checklist assigns integer points to a few findings, for `positive`
        against the other classes.
    checklist : str or Path, optional
        A TOML file of points, with an optional threshold, to use as the head. `sensitivity` overrides that threshold.
    residual : bool
        Add the class evidence that bypasses the concepts, as one labelled term of each distance. The model
        is then no longer a pure bottleneck. The "clpc" and "checklist" heads reject it.
    strategy : "sequential", "independent" or "joint"
        How the concept predictor and the head are trained.
    concept_training : "auto", "supervised", "knn" or "sant"
        How the concept predictor is trained when some annotations are missing.
    confidence : float
        The target probability that a prediction set contains the true class.
    coverage : "auto", "balanced", "marginal" or "per-class"
        "marginal" guarantees `confidence` over all cases, and "per-class" within each class. "balanced" is "marginal"
        with class-conditional thresholds that limit undercoverage, empirically and with no proof. "auto" is
        "balanced", or the paper's "marginal" for the "clpc" head.
    false_alarms : float
        The fraction of in-distribution images to abstain on. With 0, the model never abstains.
    positive : str or list of str, optional
        The classes that must not be missed. Each case then has a `risk` and a `refer`.
    sensitivity : float, optional
        The fraction of positive cases that must be referred. The default is 0.95.
    folds : int, optional
        Train on all rows except the test rows, and calibrate by cross-validation with this many folds. That suits a
        small table, but coverage is then empirical, with no proof.
    seed : int
        The random seed for splits, folds and training.
    backbone : str, Path or torch.nn.Module
        A timm model name, "hf-hub:OWNER/NAME", or a directory saved by timm. A module maps (N, 3, H, W) RGB images in
        [0, 1] to embeddings (N, D), tokens (N, T, D) or a feature map (N, C, H, W). `fit` takes a copy of it.
    image_size : int, optional
        The width and height in pixels that images are resized to. By default, a large table tries sizes under 224.
    window : str or (float, float), optional
        The values of CT volumes or slices that become black and white, or a preset such as "lung". "percentile" scales
        each volume by its own values. By default, it is chosen from the header or the values.
    crop_mm : float, optional
        The side in mm of the cube around a volume's region, or around its center. By default, it is chosen from the
        regions, and a large volume with no region is read whole, as slices.
    device : str
        "auto", "cpu", "cuda", "cuda:N" or "mps".
    precision : "auto" or "fp32"
        "auto" uses bf16 where the hardware supports it.
    skip_unreadable : bool
        Log and exclude unreadable images. By default, a table with any is rejected.
    finetune : bool
        Train the backbone too.
    finetune_blocks, epochs, learning_rate, augment, batch_size
        For fine-tuning: the number of final blocks to train (0 for all), the maximum number of epochs, the peak
        learning rate, the augmentation ("turn", "mirror" or "none"), and the number of images in a step.
    solver, sparsity, binarisation, concept_weight
        From the CLPC paper: "exact" or "relaxed", lambda_s, lambda_b, and the lambda of joint training.
    neighbours, pseudo_weight, structure_weight, denoise, reference
        From SANT-CBM: the number of neighbors for a pseudo-label, lambda_u, lambda_s, whether to use the mixture
        weights, and a table of concept pairs with their correlation.

    Examples
    --------
    >>> import clearcbm as cc
    >>> model = cc.ConceptBottleneck(confidence=0.9).fit("cases.csv")
    >>> print(model.evaluation, model.rules())
    >>> model.predict("new/lesion.jpg")[0].label_set
    >>> model.save("model")
    """

    def __init__(
        self,
        *,
        features: FeatureSource | None = None,
        scheduler: str | None = None,
        task: str = FitOptions.task,
        order: str | Iterable[str] | None = FitOptions.order,
        head: str = FitOptions.head,
        checklist: str | Path | None = FitOptions.checklist,
        residual: bool = FitOptions.residual,
        strategy: str = FitOptions.strategy,
        concept_training: str = FitOptions.concept_training,
        confidence: float = FitOptions.confidence,
        coverage: str = FitOptions.coverage,
        false_alarms: float = FitOptions.false_alarms,
        positive: str | Iterable[str] | None = FitOptions.positive,
        sensitivity: float | None = FitOptions.sensitivity,
        folds: int | None = FitOptions.folds,
        seed: int = FitOptions.seed,
        backbone: str | Path | nn.Module = FitOptions.backbone,
        image_size: int | None = FitOptions.image_size,
        window: str | tuple[float, float] | None = FitOptions.window,
        crop_mm: float | None = FitOptions.crop_mm,
        device: str = FitOptions.device,
        precision: str = FitOptions.precision,
        skip_unreadable: bool = FitOptions.skip_unreadable,
        finetune: bool = FitOptions.finetune,
        finetune_blocks: int = FitOptions.finetune_blocks,
        epochs: int = FitOptions.epochs,
        learning_rate: float = FitOptions.learning_rate,
        augment: str = FitOptions.augment,
        batch_size: int = FitOptions.batch_size,
        solver: str = FitOptions.solver,
        sparsity: float = FitOptions.sparsity,
        binarisation: float = FitOptions.binarisation,
        concept_weight: float = FitOptions.concept_weight,
        neighbours: int = FitOptions.neighbours,
        pseudo_weight: float = FitOptions.pseudo_weight,
        structure_weight: float = FitOptions.structure_weight,
        denoise: bool = FitOptions.denoise,
        reference: str | Path | None = FitOptions.reference,
    ) -> None:
        self._params, self._options = _resolve_params(locals())
        self._state: ModelState | None = None
        self.unreadable_count = 0  # images that the last fit, calibration or evaluation skipped

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the constructor's arguments, as the objects that were passed. `deep` has no effect.

        Examples
        --------
        >>> cc.ConceptBottleneck(**model.get_params())
        """
        return dict(self._params)

    def set_params(self, **params: Any) -> Self:
        """Change constructor arguments, and return the model. Invalid `params` are rejected, and change nothing.

        A fitted or loaded model keeps its fit if only `device`, `precision`, `skip_unreadable` or `scheduler` change.
        Any other change makes it unfitted. To change `confidence` without training again, use `calibrate`.

        Examples
        --------
        >>> model.set_params(device="cpu").predict("lesion.jpg")
        >>> model.set_params(head="logistic").fit("cases.csv")
        """
        if unknown_names := sorted(params.keys() - self._params.keys()):
            raise InputError(
                f"ConceptBottleneck has no parameter {unknown_names[0]!r}: "
                f"choose from {format_list(self._params, len(self._params))}"
            )
        new_params, new_options = _resolve_params(self._params | params)
        changed_names = {name for name, value in vars(new_options).items() if value != getattr(self._options, name)}
        if is_torch_module(new_params["backbone"]) and new_params["backbone"] is not self._params["backbone"]:
            changed_names.add("backbone")
        if new_params["features"] is not self._params["features"] or not changed_names.issubset(RUNTIME_PARAMS):
            self._state = None
        elif self._state is not None and changed_names:
            changes = {name: getattr(new_options, name) for name in changed_names}
            self._state = replace(self._state, options=replace(self._state.options, **changes), embedder=None)
        self._params, self._options = new_params, new_options
        return self

    @property
    def options(self) -> FitOptions:
        """The validated options, with `coverage="auto"` resolved."""
        return self._options

    @property
    def calibrated_model(self) -> CalibratedModel:
        """The immutable result of the fit."""
        return self._require_state().model

    @property
    def classes(self) -> tuple[str, ...]:
        """The class names, sorted. Grades are in their order."""
        return self.calibrated_model.classes

    @property
    def evaluation(self) -> Evaluation | None:
        """The metrics on the test rows of the fit. With no test rows, they are cross-validated if there were folds."""
        return self._require_state().evaluation

    @property
    def identity(self) -> str | None:
        """The digest of the saved model, or None until it is saved or loaded."""
        return None if self._state is None else self._state.identity

    def fit(
        self,
        data: Table,
        features: FeatureSource | None = None,
        predictions: str | Path | None = None,
        against: str | Path | ConceptBottleneck | None = None,
        by: str | Iterable[str] | None = None,
    ) -> Self:
        """Train on the training rows, calibrate on the val rows or on folds, and evaluate on the test rows.

        Parameters
        ----------
        data : Dataset, str, Path, pandas.DataFrame or torch.utils.data.Dataset
            The table. Use `read_table` if its columns do not have the default names.
        features : array of shape (rows, embedding_dim), str or Path, optional
            Embeddings that replace the images. Later calls on the same table can omit them.
        predictions : str or Path, optional
            With `folds`: a .csv, .jsonl or .parquet file for each labeled row's held-out prediction and true class.
        against : str, Path or ConceptBottleneck, optional
            A comparator on the same cases: another model or its directory, a column of classes, or a column of scores.
            "COLUMN:CLASS" names the class that a score increases with.
        by : str or list of str, optional
            Columns that define subgroups for the metrics.

        Examples
        --------
        >>> model = cc.ConceptBottleneck().fit(cc.read_table("cases.xlsx", label="diagnosis", group="patient"))
        >>> small = cc.ConceptBottleneck(folds=5).fit("cases.csv", predictions="held-out.csv", against="_birads")
        """
        from clearcbm.api.tables import load_training_dataset, resolve_task
        from clearcbm.api.training import fit_dataset, validate_predictions_path, write_held_out_predictions

        features = self._params["features"] if features is None else features
        dataset = load_training_dataset(data, features, self.options.explicit_task, self.options.order)
        dataset, options = resolve_task(dataset, self.options)
        if predictions is not None:
            validate_predictions_path(Path(predictions), self.options, dataset)
        if is_torch_module(self._params["backbone"]) and dataset.features is None:
            from clearcbm.encoders.module_encoder import export_module

            options = replace(options, backbone=str(export_module(self._params["backbone"], options.image_size)))
        result = fit_dataset(dataset, options, self._params["scheduler"], _unwrap_comparator(against), by)
        self._state = result.state
        embedded = result.embedded_dataset
        self.unreadable_count = embedded.excluded_counts.unreadable + embedded.embeddings.skipped_image_count
        if predictions is not None:
            write_held_out_predictions(Path(predictions), result)
        return self

    def calibrate(
        self,
        data: Table | None = None,
        features: FeatureSource | None = None,
        confidence: float | None = None,
        coverage: str | None = None,
        codebook: CodebookSource | None = None,
        sensitivity: float | None = None,
        positive: str | Iterable[str] | None = None,
    ) -> ConceptBottleneck:
        """Return a new model with the same concept predictor and head, and recalibrated prediction sets.

        A table also adapts the probabilities to its site and class distribution, if it shows that this helps.

        Parameters
        ----------
        data : Dataset, str, Path, pandas.DataFrame or torch.utils.data.Dataset, optional
            Labeled rows that did not train the model: the val rows, or all but the test rows of another site's table.
            Without a table, the model's calibration rows are kept.
        features : array of shape (rows, embedding_dim), str or Path, optional
            The table's embeddings, for a model that was fitted on features.
        confidence, coverage, sensitivity, positive : optional
            New values for these options. `positive` needs a table.
        codebook : str, Path or dict, optional
            The meaning of another site's columns. By default, the training table's column mapping is used.

        Examples
        --------
        >>> site_model = model.calibrate("new-site.csv")
        >>> strict_model = model.calibrate(confidence=0.99)
        """
        from clearcbm.api.training import recalibrate_state, validate_calibration_arguments

        targets = {"confidence": confidence, "coverage": coverage, "sensitivity": sensitivity, "positive": positive}
        validate_calibration_arguments(data is not None, features=features, codebook=codebook, **targets)
        changes: dict[str, Any] = {name: value for name, value in targets.items() if value is not None}
        model = ConceptBottleneck(
            **self._params | vars(self._require_state().options) | {"backbone": self._params["backbone"]} | changes
        )
        dataset = None if data is None else self.read(data, features, codebook=codebook)
        model._state, model.unreadable_count = recalibrate_state(self._require_state(), model.options, dataset)
        return model

    def evaluate(
        self,
        data: Table,
        features: FeatureSource | None = None,
        by: str | Iterable[str] | None = None,
        readings: bool = False,
        codebook: CodebookSource | None = None,
        against: str | Path | ConceptBottleneck | None = None,
    ) -> Evaluation:
        """Compute the model's metrics on rows that neither trained nor calibrated it.

        Parameters
        ----------
        data : Dataset, str, Path, pandas.DataFrame or torch.utils.data.Dataset
            Its test rows are evaluated, or all its labeled rows if it has no split or did not train the model.
        features : array of shape (rows, embedding_dim), str or Path, optional
            The table's embeddings, for a model that was fitted on features.
        by : str or list of str, optional
            Columns that define subgroups for the metrics.
        readings : bool
            Apply each row's non-missing concept cells as interventions, to evaluate clinician and model together.
        codebook : str, Path or dict, optional
            The meaning of another site's columns. By default, the training table's column mapping is used.
        against : str, Path or ConceptBottleneck, optional
            A comparator on the same cases: another model or its directory, a column of classes, or a column of scores.
            "COLUMN:CLASS" names the class that a score increases with.

        Examples
        --------
        >>> model.evaluate("cases.csv", by="site")["by"]["north"]["coverage"]
        >>> model.evaluate("cases.csv", against="_birads:malignant")["against"]["p"]
        """
        from clearcbm.api.evaluation import evaluate_model

        dataset = self.read(data, features, codebook=codebook)
        metrics = evaluate_model(self._require_state(), dataset, by, readings, _unwrap_comparator(against))
        self.unreadable_count = metrics["left_out"]["unreadable"] + metrics.get("skipped_images", 0)
        return Evaluation(metrics, table=dataset.name)

    def predict(
        self,
        inputs: object = None,
        features: FeatureSource | None = None,
        root: str | Path | None = None,
        image: str | Sequence[str] | None = None,
        scheduler: str | None = None,
        readings: bool = False,
        given: Mapping[str, object] | None = None,
        region: object = None,
        codebook: CodebookSource | None = None,
        keep: str | Iterable[str] = (),
        case: str | None = None,
    ) -> Predictions:
        """Return one `Case` for each image or case, in order. An unreadable image gives a case with an `error`.

        Parameters
        ----------
        inputs : one or a list of paths, tables, PIL images, arrays, tensors or file bytes
            A tensor is (3, H, W) or (N, 3, H, W), with uint8 values or floats in [0, 1] that are not normalized.
            A path names an image, a directory or a table. With `features`, the inputs only supply the names.
            A list within the list is the images of one case (see `predict_case`).
        features : array of shape (rows, embedding_dim), str or Path, optional
            Embeddings that replace the images.
        root : str or Path, optional
            The base directory of a table's image paths. By default, the table's directory.
        image : str, optional
            A table's column of image paths. By default, that of the training table.
        scheduler : str, optional
            The address of a Dask scheduler whose workers embed the image files.
        readings : bool
            Apply each row's non-missing concept cells as interventions.
        given : dict, optional
            For one image, {covariate: value}. A table supplies its own covariates.
        region : optional
            For a model that was fitted on regions. With one image: its mask, as a path, a PIL image or an array, or
            its box (left, top, right, bottom) in pixels. With a table: its column, by default the training table's.
        codebook : str, Path or dict, optional
            The meaning of another site's columns. By default, the training table's column mapping is used.
        keep : str or list of str
            Columns of a table to copy to each case's `kept`, and so to its record and to `to_frame`.
        case : str, optional
            A table's column of case ids. By default, that of the training table.

        Examples
        --------
        >>> model.predict("cases.csv", keep=["patient", "age"]).to_frame()
        >>> [case.label for case in model.predict("new-images/")]
        >>> model.predict("scan.png", region=(120, 80, 210, 150))[0].label
        """
        cases = self.stream(inputs, features, root, image, scheduler, readings, given, region, codebook, keep, case)
        return Predictions(cases)

    def stream(
        self,
        inputs: object = None,
        features: FeatureSource | None = None,
        root: str | Path | None = None,
        image: str | Sequence[str] | None = None,
        scheduler: str | None = None,
        readings: bool = False,
        given: Mapping[str, object] | None = None,
        region: object = None,
        codebook: CodebookSource | None = None,
        keep: str | Iterable[str] = (),
        case: str | None = None,
    ) -> Iterator[Case]:
        """Yield the cases of `predict` one at a time, in constant memory.

        Parameters
        ----------
        inputs, features, root, image, scheduler, readings, given, region, codebook, keep, case
            As in `predict`.

        Examples
        --------
        >>> abstention_count = sum(case.abstain for case in model.stream("archive/"))
        """
        return stream_predictions(
            self._require_state(),
            inputs,
            features=features,
            root=root,
            image_column=image,
            case_column=case,
            scheduler=scheduler,
            use_interventions=readings,
            covariates=given,
            region=region,
            codebook=codebook,
            kept_columns=keep,
        )

    def predict_case(
        self,
        inputs: object = None,
        features: FeatureSource | None = None,
        given: Mapping[str, object] | None = None,
        region: object = None,
        case_id: object = None,
        root: str | Path | None = None,
    ) -> Case:
        """Return the one `Case` of several images, for a model that was fitted with `case` or on fixed views.

        Parameters
        ----------
        inputs : list of images, directory or table
            The case's images, as `predict` accepts them. Fixed views are in order, with None for a missing one,
            or a dict by their names.
        features : array of shape (images, embedding_dim), str or Path, optional
            Embeddings that replace the images, or those of the whole table.
        given : dict, optional
            {covariate: value}.
        region : list, optional
            For a model that was fitted on regions, each image's mask or box.
        case_id : optional
            The id of the case to predict, if `inputs` is a table of several.
        root : str or Path, optional
            The base directory of a table's image paths.

        Examples
        --------
        >>> model.predict_case(["17/transverse.png", "17/longitudinal.png"], given={"age": 9}).label_set
        >>> model.predict_case("cases.csv", case_id=17).image_contributions()
        """
        case_id = None if case_id is None else str(case_id)
        return predict_single_case(
            self._require_state(), inputs, features, covariates=given, region=region, case_id=case_id, root=root
        )

    def from_images(self, images: Iterable[tuple[str | None, object]]) -> Iterator[Case]:
        """Yield a case for each named image, as `stream` does.

        Parameters
        ----------
        images : iterable of (name, path or image)
            Each name becomes its case's `image`.

        Examples
        --------
        >>> next(model.from_images([("scan 7", pixels)]))
        """
        from clearcbm.data.inputs import PredictionInput

        return predict_images(self._require_state(), (PredictionInput(name, source) for name, source in images))

    def embed(
        self,
        inputs: object,
        root: str | Path | None = None,
        image: str | Sequence[str] | None = None,
        region: object = None,
    ) -> FloatArray:
        """Return the (images, embedding_dim) embeddings, which `features` accepts. An unreadable image is an error.

        Parameters
        ----------
        inputs, root, image, region
            As in `predict`.

        Examples
        --------
        >>> embeddings = model.embed("cases.csv")
        >>> model.predict("cases.csv", features=embeddings)
        """
        return embed_inputs(self._require_state(), inputs, root, image, region)

    def rules(self, most: int | None = DEFAULT_MAX_LINES, checklist: str | Path | None = None) -> Rules:
        """Return {class: Rule}, which prints as lines of text, or as points for a checklist head.

        Parameters
        ----------
        most : int or None
            The maximum number of lines in each rule, by descending weight. None includes all.
        checklist : str or Path, optional
            A .toml file to write a checklist head's points and threshold to, for editing and refitting.

        Examples
        --------
        >>> print(model.rules()["melanoma"])
        """
        if checklist is not None:
            from clearcbm.reporting.model.checklist import write_checklist

            write_checklist(self.calibrated_model, Path(checklist))
        return build_rules(self.calibrated_model, most)

    def suggest(
        self,
        data: Table,
        features: FeatureSource | None = None,
        count: int = 20,
        codebook: CodebookSource | None = None,
    ) -> Suggestions:
        """Rank the training rows to annotate next, and the annotations and labels that are most likely to be wrong.

        Parameters
        ----------
        data : Dataset, str, Path, pandas.DataFrame or torch.utils.data.Dataset
            The current version of the training table. Rows that did not train the model are ignored.
        features : array of shape (rows, embedding_dim), str or Path, optional
            The table's embeddings, for a model that was fitted on features.
        count : int
            The maximum number of suggestions of each kind.
        codebook : str, Path or dict, optional
            The meaning of another site's columns. By default, the training table's column mapping is used.

        Examples
        --------
        >>> [entry["image"] for entry in model.suggest("cases.csv", count=10).annotate]
        """
        from clearcbm.reporting.suggestions import Suggestions

        state = self._require_state()
        dataset = self.read(data, features, codebook=codebook)
        return Suggestions.from_dataset(state.model, dataset, state.create_row_embedder(), count)

    def discover(
        self,
        data: Table,
        file: str | Path | None = None,
        features: FeatureSource | None = None,
        codebook: CodebookSource | None = None,
    ) -> Discovery:
        """Find directions of the training embeddings that predict the class beyond the concepts.

        Parameters
        ----------
        data : Dataset, str, Path, pandas.DataFrame or torch.utils.data.Dataset
            The current version of the training table. Rows that did not train the model are ignored.
        file : str or Path, optional
            An .html file for the page. It holds patient images, so it cannot be in a model's directory.
        features : array of shape (rows, embedding_dim), str or Path, optional
            The table's embeddings, for a model that was fitted on features.
        codebook : str, Path or dict, optional
            The meaning of another site's columns. By default, the training table's column mapping is used.

        Examples
        --------
        >>> model.discover("cases.csv", "missing.html").directions[0]["classes"]
        """
        from clearcbm.api.discovery import discover_concepts
        from clearcbm.reporting.discovery import check_page_path

        if file is not None:
            check_page_path(Path(file))
        dataset = self.read(data, features, codebook=codebook)
        discovery, self.unreadable_count = discover_concepts(self._require_state(), dataset)
        if file is not None:
            discovery.write(file)
        return discovery

    def save(self, folder: str | Path) -> None:
        """Write the model, its model card, and its report with the tables and plots.

        Parameters
        ----------
        folder : str or Path
            A new or empty directory, or a model directory, which is replaced atomically.

        Examples
        --------
        >>> model.save("model")
        """
        self._require_state().save_directory(folder)

    def report(self, file: str | Path, evaluation: Evaluation | None = None) -> None:
        """Write an HTML report, with each table as CSV and each plot as SVG in the same directory.

        Parameters
        ----------
        file : str or Path
            A path that ends in .html. `NAME.html` is accompanied by `NAME-roc.svg`, `NAME-classes.csv` and so on.
        evaluation : Evaluation, optional
            A result of `evaluate`. By default, the metrics of the fit.

        Examples
        --------
        >>> model.report("new-site.html", model.evaluate("new-site.csv", by=["sex", "scanner"]))
        """
        from clearcbm.reporting.evaluation.report import write_report

        state = self._require_state()
        evaluation = evaluation or state.evaluation
        metrics, table_path = (evaluation.metrics, evaluation.table_path) if evaluation else (None, None)
        write_report(Path(file), state.model, metrics, state.directory_name, table_path)

    def export(self, file: str | Path) -> None:
        """Write one ONNX graph that maps pixels to the prediction set and the abstention.

        Parameters
        ----------
        file : str or Path
            A path that ends in .onnx.

        Examples
        --------
        >>> model.export("model.onnx")
        """
        from clearcbm.serialization.onnx import export_onnx

        export_onnx(self.calibrated_model, Path(file))

    def read(self, data: Table, features: FeatureSource | None = None, **columns: object) -> Dataset:
        """Read a table with the training table's column mapping.

        Parameters
        ----------
        data : Dataset, str, Path, pandas.DataFrame or torch.utils.data.Dataset
            The table.
        features : array of shape (rows, embedding_dim), str or Path, optional
            The table's embeddings, for a model that was fitted on features.
        **columns
            Keywords of `read_table` that override the mapping.

        Examples
        --------
        >>> model.evaluate(model.read("new-site.csv", label="histology"))
        """
        from clearcbm.api.tables import load_model_dataset

        state = self._require_state()
        return load_model_dataset(state.model, data, features, state.table_features, columns)

    def embedder(self) -> Embedder:
        """Return the embedder that runs the backbone on the local device, creating it on the first call."""
        return self._require_state().get_embedder()

    def _require_state(self) -> ModelState:
        if self._state is None:
            raise InputError(
                "the model is not fitted, or set_params() changed it after the fit: call fit(), or load a saved model "
                "with clearcbm.load()"
            )
        return self._state

    def __repr__(self) -> str:
        defaults = vars(FitOptions()) | {"coverage": HEADS[self.options.head].default_coverage}
        arguments = [f"{name}={value!r}" for name, value in vars(self.options).items() if value != defaults[name]]
        call = f"ConceptBottleneck({', '.join(arguments)})"
        return call if self._state is None else f"{call}\n{format_model_overview(self._state.model)}"


def load(
    folder: str | Path,
    device: str = "auto",
    precision: str | None = None,
    backbone: str | Path | None = None,
    skip_unreadable: bool = False,
) -> ConceptBottleneck:
    """Load a model that was saved by this or any earlier release.

    Parameters
    ----------
    folder : str or Path
        The directory that `save` or `clearcbm fit` wrote.
    device : str
        "auto", "cpu", "cuda", "cuda:N" or "mps".
    precision : "auto" or "fp32", optional
        By default, that of the fit.
    backbone : str or Path, optional
        A directory with the weights that the model was fitted with, if they have moved.
    skip_unreadable : bool
        Exclude unreadable images in `evaluate`, `calibrate` and `suggest`, and from a case of several in `predict`.

    Examples
    --------
    >>> cc.load("model").predict("lesion.jpg")
    """
    state = ModelState.from_directory(
        folder, backbone, device=device, precision=precision, skip_unreadable=skip_unreadable
    )
    model = ConceptBottleneck(**vars(state.options))
    model._state = state
    return model


def _resolve_params(arguments: Mapping[str, Any]) -> tuple[dict[str, Any], FitOptions]:
    """Return the constructor's `arguments` without `self`, and the validated options among them.

    Each argument keeps its identity, as `sklearn.base.clone` requires. An iterator is stored as a tuple, because
    validation would exhaust it.
    """
    params: dict[str, Any] = {
        name: tuple(value) if isinstance(value, Iterator) else value for name, value in arguments.items()
    }
    params.pop("self", None)
    values = {name: value for name, value in params.items() if name not in ("features", "scheduler")}
    if is_torch_module(params["backbone"]):
        values["backbone"] = type(params["backbone"]).__name__  # `fit` replaces it with the exported directory
    return params, FitOptions(**values)


def _unwrap_comparator(against: str | Path | ConceptBottleneck | None) -> ComparatorSource:
    return against._require_state() if isinstance(against, ConceptBottleneck) else against
