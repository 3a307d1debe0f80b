"""Fig. 4 of the CLPC paper, and accuracy against the number of concepts queried without knowing the true class."""

from collections.abc import Callable, Iterator

import numpy as np
from matplotlib.ticker import MaxNLocator

from clearcbm.calibration.model import CalibratedModel
from clearcbm.data.schema import MISSING, Concept, ConceptSchema
from clearcbm.experiments.repeats import Experiment, Measurement, Study, Trial, plot_curves, plot_points
from clearcbm.explain.counterfactuals import find_counterfactual
from clearcbm.explain.interventions import compute_concept_entropy, compute_query_utility, find_greedy_interventions
from clearcbm.metrics.classification import compute_summary_metrics
from clearcbm.models.head_registry import DEFAULT_HEAD
from clearcbm.reporting.plotting import Plot
from clearcbm.utils.arrays import FloatArray, subsample_indices

# {head: {search method: label}}
METHOD_LABELS = {
    "logistic": {"importance": "LR-FI", "gain": "LR-Gain", "exact": "LR, exact minimum"},
    "clpc": {"gain": "CLPC-Gain", "exact": "CLPC, exact minimum"},
    "weighted": {"gain": "weighted, gain", "exact": "weighted, exact minimum"},
}
MAX_QUERIES = 10
MAX_MISCLASSIFIED_ROWS = 200
MAX_QUERIED_ROWS = 4000


def run_experiment(experiment: Experiment) -> Iterator[Measurement]:
    """Measure the search methods and the query policies, for each split."""
    for repeat, trial in experiment.iterate_trials():
        models = {head_name: trial.train_model(head_name) for head_name in METHOD_LABELS}
        for head_name, method_labels in METHOD_LABELS.items():
            for measurement in _count_required_interventions(trial, models[head_name], method_labels):
                yield {"repeat": repeat, **measurement}
        for measurement in _evaluate_query_policies(trial, models[DEFAULT_HEAD]):
            yield {"repeat": repeat, **measurement}


def _count_required_interventions(
    trial: Trial, model: CalibratedModel, method_labels: dict[str, str]
) -> Iterator[Measurement]:
    """Yield each method's mean intervention count, over the misclassified rows that every method corrects.

    As in the paper, each score is an independent binary concept.
    """
    labels = trial.test_rows.labels
    binary_schema = ConceptSchema(tuple(map(Concept, model.schema.score_names)))
    no_interventions = binary_schema.encode_interventions({})
    is_misclassified = model.head.compute_distances(trial.head_inputs).argmin(axis=1) != labels
    indices = subsample_indices(np.flatnonzero(is_misclassified), MAX_MISCLASSIFIED_ROWS, model.options.seed)

    def count_interventions(index: int, method: str) -> float:
        inputs = trial.head_inputs[index]
        if method == "exact":
            interventions, _ = find_counterfactual(model.head, binary_schema, inputs, no_interventions, labels[index])
        else:
            interventions = find_greedy_interventions(model.head, inputs, no_interventions, labels[index], method)
        return np.nan if interventions is None else len(interventions)

    counts = np.array(
        [[count_interventions(index, method) for index in indices.tolist()] for method in method_labels], np.float64
    )
    is_corrected_by_all = np.isfinite(counts).all(axis=0)
    for method_label, method_counts in zip(method_labels.values(), counts, strict=True):
        yield {
            "method": method_label,
            "edits": float(method_counts[is_corrected_by_all].mean()) if is_corrected_by_all.any() else None,
            "mistakes": len(indices),
            "mended": float(np.isfinite(method_counts).mean()) if indices.size else None,
        }


def _evaluate_query_policies(trial: Trial, model: CalibratedModel) -> Iterator[Measurement]:
    """Yield each policy's metrics after each query. The annotation answers a query before the next is selected."""
    schema = model.schema
    rng = np.random.default_rng(model.options.seed)
    indices = subsample_indices(np.flatnonzero(trial.test_rows.is_annotated), MAX_QUERIED_ROWS, model.options.seed)
    if not indices.size:
        return
    rows = trial.test_rows[indices]
    scores = trial.test_scores[indices]
    inputs = trial.head_inputs[indices]
    concepts = model.predict_concepts(rows.model_inputs)
    # Each policy maps the interventions so far to the (rows, concepts) utility of each query.
    policies: dict[str, Callable[[FloatArray], FloatArray]] = {
        "next_question": lambda interventions: np.stack(
            [compute_query_utility(model.head, schema, *case) for case in zip(inputs, interventions, strict=True)]
        ),
        "most uncertain": lambda interventions: compute_concept_entropy(schema, scores),
        "random": lambda interventions: rng.random((len(rows), len(schema))),
    }
    for policy_name, compute_utility in policies.items():
        interventions = np.full(scores.shape, np.nan)
        is_available = rows.codes != MISSING
        for query_count in range(min(MAX_QUERIES, len(schema)) + 1):
            if query_count:
                best_concepts = np.where(is_available, compute_utility(interventions), -1).argmax(axis=1)
                is_queried = (np.arange(len(schema)) == best_concepts[:, None]) & is_available
                interventions = np.where(is_queried[:, schema.concept_indices], rows.interventions, interventions)
                is_available &= ~is_queried
            batch = model.predict_from_concepts(concepts, rows.covariates, interventions)
            metrics = compute_summary_metrics(batch, rows.labels, rows.groups)
            yield {"method": policy_name, "questions": query_count, **metrics}


def plot_results(experiment: Experiment, rows: list[Measurement]) -> dict[str, Plot]:
    plot = Plot(10, 3.8)
    search_axes, query_axes = plot.subplots(1, 2)
    plot_points(search_axes, [row for row in rows if row["questions"] is None], "method", "edits")
    search_axes.set(xlabel="Edits to mend a mistake", title="Knowing the true class")
    if query_rows := [row for row in rows if row["questions"] is not None]:
        plot_curves(query_axes, query_rows, "method", "questions", "top1")
    query_axes.set(xlabel="Questions answered", ylabel="Top-1 (%)", title="Not knowing it")
    query_axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return {"interventions": plot}


STUDY = Study(("method", "questions"), run_experiment, plot_results, resamples_split=True)
