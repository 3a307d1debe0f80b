"""`PrototypeClassifier`: the head alone, as a scikit-learn classifier over concept scores."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from clearcbm.calibration.conformal import get_min_group_count
from clearcbm.data.fingerprints import compute_row_digests
from clearcbm.data.rows import Rows
from clearcbm.data.schema import Concept, ConceptSchema
from clearcbm.data.text import find_name_index
from clearcbm.models.covariates import CovariateIndicators
from clearcbm.models.head_registry import DEFAULT_HEAD, HEADS
from clearcbm.models.heads import compute_probabilities
from clearcbm.models.model import SecondStage
from clearcbm.models.options import FitOptions
from clearcbm.reporting.case.explanation import Explanation
from clearcbm.reporting.model.rules import DEFAULT_MAX_LINES, Rules, build_rules
from clearcbm.reporting.warnings import get_rule_warnings
from clearcbm.training.calibration import fit_decision_rule
from clearcbm.training.heads.frequencies import compute_concept_frequencies, estimate_concept_frequencies
from clearcbm.training.heads.trainer import calibrate_temperature, create_head_trainer
from clearcbm.utils.array_api import convert_tensor, to_numpy
from clearcbm.utils.arrays import (
    MAX_SHORT_ROW_LENGTH,
    Array,
    BoolArray,
    FloatArray,
    compute_row_argmin,
    factorize_values,
    iter_slices,
)
from clearcbm.utils.errors import InputError, format_list

BLOCK_CELLS = 1 << 18  # scores and distances in one block, so that it fits in the CPU cache
MIN_BLOCK_ROWS = 512
TEMPERATURE_SAMPLE_SIZE = 300
FINGERPRINT_SAMPLE_SIZE = 64
SCORE_DTYPES = [np.float64, np.float32]


class PrototypeClassifier(ClassifierMixin, BaseEstimator):
    """A classifier of concept scores in [0, 1], by their distance to one binary prototype for each class.

    Parameters
    ----------
    method : "weighted" or "clpc"
        The default head, or the CLPC paper's unweighted distance.
    solver : "exact" or "relaxed"
        For "clpc": the exact solution, or the paper's relaxation, optimized with Adam.
    sparsity, binarisation : float
        For "clpc": the paper's lambda_s and lambda_b.
    random_state : int or None

    Attributes
    ----------
    classes_ : array of shape (classes,)
    prototypes_, weights_ : arrays of shape (classes, concepts)
    offsets_ : array of shape (classes,)
        The distance to class j is `offsets_[j] + sum(weights_[j] * abs(x - prototypes_[j]))`.
    thresholds_ : array of shape (classes,)
        The conformal thresholds, set by `conformalize`.

    Examples
    --------
    >>> head = PrototypeClassifier().fit(train_scores, train_labels)
    >>> head.conformalize(val_scores, val_labels, confidence=0.95).predict_set(new_scores)
    """

    def __init__(
        self,
        method: str = DEFAULT_HEAD,
        solver: str = FitOptions.solver,
        sparsity: float = FitOptions.sparsity,
        binarisation: float = FitOptions.binarisation,
        random_state: int | None = 0,
    ) -> None:
        self.method = method
        self.solver = solver
        self.sparsity = sparsity
        self.binarisation = binarisation
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: ArrayLike, concepts: ArrayLike | None = None) -> Self:
        """Fit the prototype and the weights of each class.

        Parameters
        ----------
        X : array of shape (rows, concepts)
            Concept scores, ideally from a model that was not trained on these rows.
        y : array of shape (rows,)
            Class labels.
        concepts : array of the shape of X, optional
            The true concept values, with NaN for missing. They train the head to accept interventions.

        Examples
        --------
        >>> PrototypeClassifier().fit(scores, labels, concepts=annotations)
        """
        options = self._build_options()
        scores, y = validate_data(self, convert_tensor(X), convert_tensor(y), dtype=SCORE_DTYPES)
        check_classification_targets(y)
        self.classes_, labels = np.unique(np.asarray(y), return_inverse=True)
        if len(self.classes_) < 2:
            raise InputError(f"y has only one class, {self.classes_.tolist()}: a classifier requires at least 2")
        annotations = None if concepts is None else np.asarray(convert_tensor(concepts), dtype=np.float32)
        if annotations is not None and annotations.shape != scores.shape:
            raise InputError(f"concepts has shape {annotations.shape}, but must have the shape of X, {scores.shape}")
        rows = Rows.from_scores(_clip_scores(scores), labels, len(self.classes_), annotations)
        trainer = create_head_trainer(options)
        head = trainer.fit(rows)
        if trainer.needs_temperature():
            head = calibrate_temperature(head, rows[:: max(1, len(rows) // TEMPERATURE_SAMPLE_SIZE)])
        rules = head.linear_rules
        assert rules is not None
        self.head_ = rules
        self.prototypes_ = rules.prototypes.astype(int)
        self.weights_ = rules.weights
        self.offsets_ = rules.offsets
        self.class_sizes_ = np.bincount(labels)
        self.concept_frequencies_ = (
            estimate_concept_frequencies(rows) if annotations is None else compute_concept_frequencies(rows)
        )
        self.training_fingerprint_ = _compute_matrix_fingerprint(scores)
        for stale_attribute in ("decision_rule_", "thresholds_"):
            self.__dict__.pop(stale_attribute, None)
        for message in get_rule_warnings(head, self.classes_.tolist()):
            warnings.warn(message, stacklevel=2)
        return self

    def distances(self, X: ArrayLike) -> FloatArray:
        """Return the (rows, classes) distances from the scores `X` to each prototype, in the order of `classes_`."""
        return self._map_distance_blocks(X, lambda distances: distances)

    def decision_function(self, X: ArrayLike) -> FloatArray:
        """Return the negated distances of `X`, or for two classes, the first distance minus the second."""
        distances = self.distances(X)
        return distances[:, 0] - distances[:, 1] if distances.shape[1] == 2 else -distances

    def predict(self, X: ArrayLike) -> Array:
        """Return the class with the smallest distance for each row of the scores `X`."""
        class_indices = self._map_distance_blocks(X, compute_row_argmin)
        return self.classes_[class_indices]

    def predict_proba(self, X: ArrayLike) -> FloatArray:
        """Return the (rows, classes) probabilities for the scores `X`, in the order of `classes_`."""
        return self._map_distance_blocks(X, lambda distances: compute_probabilities(self.head_, distances))

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the accuracy of the predictions for `X` against the labels `y`, weighted by any `sample_weight`."""
        return float(super().score(X, convert_tensor(y), convert_tensor(sample_weight)))

    def conformalize(
        self,
        X: ArrayLike,
        y: ArrayLike,
        confidence: float = 0.95,
        coverage: str = "marginal",
        groups: ArrayLike | None = None,
    ) -> Self:
        """Calibrate the prediction sets.

        Parameters
        ----------
        X, y : arrays
            The scores and labels of rows that were not passed to `fit`.
        confidence : float
            The target probability that a prediction set contains the true class.
        coverage : "marginal", "balanced" or "per-class"
            "balanced" adds class-conditional thresholds, each computed from that class's rows of `X`.
        groups : array of shape (rows,), optional
            Group identifiers, such as patients. Each group has a total weight of 1.

        Examples
        --------
        >>> head.conformalize(val_scores, val_labels, confidence=0.9, groups=val_patients)
        """
        options = replace(self._build_options(), confidence=confidence, coverage=coverage, false_alarms=0)
        scores = self._validate_scores(X)
        labels = to_numpy(y).ravel()
        group_indices = np.arange(len(labels)) if groups is None else factorize_values(to_numpy(groups))
        if not len(scores) == len(labels) == len(group_indices):
            raise InputError(
                "X, y and groups must have the same number of rows, "
                f"not {len(scores):,}, {len(labels):,} and {len(group_indices):,}"
            )
        unknown_classes = np.setdiff1d(labels, self.classes_)
        if unknown_classes.size:
            raise InputError(f"y has classes that were not fitted: {format_list(unknown_classes)}")
        if _compute_matrix_fingerprint(scores) == self.training_fingerprint_:
            raise InputError(
                "X contains the training rows, which would invalidate the coverage guarantee: calibrate on held-out "
                "rows"
            )
        rows = Rows.from_scores(_clip_scores(scores), np.searchsorted(self.classes_, labels), len(self.classes_))
        rows = replace(rows, groups=group_indices)
        self.decision_rule_ = fit_decision_rule(self.head_, rows, options, np.zeros(len(rows)), 0)
        self.thresholds_ = self.decision_rule_.thresholds
        always_included = self.classes_[np.isinf(self.thresholds_)]
        if always_included.size:
            scope = " of each class" if self.decision_rule_.is_per_class else ""
            warnings.warn(
                f"every prediction set contains {format_list(always_included)}: "
                f"confidence={confidence} needs {get_min_group_count(confidence)} calibration rows{scope}",
                stacklevel=2,
            )
        return self

    def predict_set(self, X: ArrayLike) -> BoolArray:
        """Return the (rows, classes) prediction sets of `X`. Only "clpc" gives empty sets, the paper's rejections."""
        check_is_fitted(self, "decision_rule_", msg="Call conformalize() on this %(name)s before predict_set().")

        def compute_sets(distances: FloatArray) -> BoolArray:
            probabilities = compute_probabilities(self.head_, distances)
            return self.decision_rule_.compute_sets(distances, probabilities, np.zeros(len(distances)))

        return self._map_distance_blocks(X, compute_sets)

    def rules(self, most: int | None = DEFAULT_MAX_LINES) -> Rules:
        """Return {str(class): Rule}. Concepts are named by a DataFrame's columns, or else x0, x1 and so on.

        Parameters
        ----------
        most : int or None
            The maximum number of items in each rule, by descending importance. None includes all.

        Examples
        --------
        >>> print(PrototypeClassifier().fit(scores, labels).rules())
        """
        return build_rules(self._build_second_stage(), most)

    def explain(self, x: ArrayLike, label: object = None) -> Explanation:
        """Decompose one case's distance to a class into one contribution for each concept.

        Parameters
        ----------
        x : array of shape (concepts,) or (1, concepts)
            The case's scores. A pandas row is matched by its column names.
        label : optional
            One of `classes_`. By default, the predicted class.

        Examples
        --------
        >>> head.explain(scores[7]).parts
        """
        stage = self._build_second_stage()
        scores = _clip_scores(self._validate_scores(_to_row_matrix(convert_tensor(x))))
        if len(scores) != 1:
            raise InputError(f"x must contain one case, not {len(scores):,} rows")
        if label is None:
            class_index = int(self.head_.compute_distances(scores).argmin())
        else:
            class_index = find_name_index(label, stage.classes, "class")
        return Explanation.from_head(self.head_, scores[0], class_index, stage.classes[class_index], stage.input_names)

    def _build_second_stage(self) -> SecondStage:
        check_is_fitted(self, "head_")
        names = getattr(self, "feature_names_in_", [f"x{column}" for column in range(self.n_features_in_)])
        return SecondStage(
            schema=ConceptSchema(tuple(map(Concept, names))),
            classes=tuple(map(str, self.classes_)),
            class_sizes=self.class_sizes_,
            covariate_indicators=CovariateIndicators(),
            head=self.head_,
            concept_frequencies=self.concept_frequencies_,
        )

    def _build_options(self) -> FitOptions:
        methods = [name for name, spec in HEADS.items() if spec.is_prototype_method]
        if self.method not in methods:
            raise InputError(f"method must be {' or '.join(map(repr, methods))}, not {self.method!r}")
        return FitOptions(
            head=self.method,
            solver=self.solver,
            sparsity=self.sparsity,
            binarisation=self.binarisation,
            seed=self.random_state or 0,
        )

    def _validate_scores(self, X: ArrayLike) -> FloatArray:
        check_is_fitted(self, "head_")
        return validate_data(self, convert_tensor(X), reset=False, dtype=SCORE_DTYPES, ensure_all_finite=False)

    def _map_distance_blocks(self, X: ArrayLike, transform: Callable[[FloatArray], Array]) -> Array:
        """Apply `transform` to the distances of each block of rows of `X`, and concatenate the results."""
        scores = self._validate_scores(X)
        block_size = max(MIN_BLOCK_ROWS, BLOCK_CELLS // (len(self.classes_) + scores.shape[1]))
        order: Literal["C", "F"] = "F" if len(self.classes_) <= MAX_SHORT_ROW_LENGTH else "C"
        results = [
            transform(self.head_.compute_distances(_clip_scores(scores[block]), order))
            for block in iter_slices(len(scores), block_size)
        ]
        return np.concatenate(results)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.poor_score = True  # scikit-learn's checks use features outside [0, 1]
        return tags


def _to_row_matrix(scores: Any) -> Any:
    if hasattr(scores, "to_frame"):  # a pandas row
        return scores.to_frame().T
    return scores if np.ndim(scores) == 2 else np.atleast_2d(scores)


def _clip_scores(scores: FloatArray) -> FloatArray:
    min_score = scores.min()
    max_score = scores.max()
    if min_score >= 0 and max_score <= 1:
        return scores
    if not np.isfinite([min_score, max_score]).all():
        raise InputError("the concept scores in X contain NaN or infinity: pass probabilities in [0, 1]")
    warnings.warn("scores outside [0, 1] are clipped: pass probabilities, not logits", stacklevel=2)
    return scores.clip(0, 1)


def _compute_matrix_fingerprint(scores: FloatArray) -> int:
    """Hash the row count and an evenly spaced sample of the rows of `scores`."""
    sample = scores[:: max(1, len(scores) // FINGERPRINT_SAMPLE_SIZE)]
    return int(compute_row_digests(sample[None])[0]) ^ len(scores)
