"""The CLPC paper's baseline heads, fitted by scikit-learn: logistic regression and an MLP."""

import warnings
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
from threadpoolctl import ThreadpoolController

from clearcbm.data.rows import Rows
from clearcbm.models.heads import MlpHead, RuleHead
from clearcbm.training.heads.trainer import HeadTrainer
from clearcbm.utils.arrays import FloatArray, IntArray

if TYPE_CHECKING:
    from torch import nn

HIDDEN_UNITS = 64


class LogisticTrainer(HeadTrainer):
    maximizes_likelihood = True

    def fit_parameters(self, rows: Rows) -> RuleHead:
        return fit_logistic_head(rows.inputs, rows.labels)


class MlpTrainer(HeadTrainer):
    def fit_parameters(self, rows: Rows) -> MlpHead:
        return fit_mlp_head(rows.inputs, rows.labels, self.options.seed)

    def build_label_loss(self, rows: Rows) -> "nn.Module":
        from torch import nn

        from clearcbm.training.heads.label_losses import CrossEntropyLabelLoss

        hidden_layer = nn.Linear(rows.schema.score_count, HIDDEN_UNITS)
        output_layer = nn.Linear(HIDDEN_UNITS, len(rows.classes))
        return CrossEntropyLabelLoss(nn.Sequential(hidden_layer, nn.ReLU(), output_layer))


def fit_logistic_head(scores: FloatArray, labels: IntArray) -> RuleHead:
    from sklearn.linear_model import LogisticRegression

    estimator = _fit_estimator(LogisticRegression(max_iter=500), scores, labels)
    weights, bias = _expand_binary_logit(estimator.coef_.T, estimator.intercept_)
    return RuleHead.from_logits(weights.T, bias)


def fit_mlp_head(scores: FloatArray, labels: IntArray, seed: int) -> MlpHead:
    from sklearn.neural_network import MLPClassifier

    estimator = MLPClassifier((HIDDEN_UNITS,), alpha=0.05, learning_rate_init=0.005, tol=1e-3, random_state=seed)
    estimator = _fit_estimator(estimator, scores, labels)
    output_weights, output_bias = _expand_binary_logit(estimator.coefs_[1], estimator.intercepts_[1])
    return MlpHead(estimator.coefs_[0], estimator.intercepts_[0], output_weights, output_bias)


def _fit_estimator(estimator: Any, scores: FloatArray, labels: IntArray) -> Any:
    from sklearn.exceptions import ConvergenceWarning

    with (
        warnings.catch_warnings(action="ignore", category=ConvergenceWarning),
        _get_scipy_thread_pools().limit(limits=1),
    ):
        return estimator.fit(scores.astype(np.float64), labels)


@cache
def _get_scipy_thread_pools() -> ThreadpoolController:
    """Select the BLAS that SciPy's wheels bundle, whose idle threads would compete with NumPy's."""
    pools = ThreadpoolController()
    return pools.select(filepath=[pool["filepath"] for pool in pools.info() if "scipy.libs" in pool["filepath"]])


def _expand_binary_logit(weights: FloatArray, bias: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Split scikit-learn's single logit for two classes symmetrically, so that each class has a rule."""
    if len(bias) > 1:
        return weights, bias
    return np.hstack([-weights, weights]) / 2, np.hstack([-bias, bias]) / 2
