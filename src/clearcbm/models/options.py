"""The options of a fit. Python keywords, command-line flags and the saved model all derive from these fields.

Each option is declared once, in the class of the stage that owns it. A stage's functions take that class, so the type
checker rejects a read of another stage's option. `FitOptions` inherits all of them, under their flat public names.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from os import PathLike
from typing import Any, NamedTuple

from clearcbm.data.column_values import split_items
from clearcbm.data.task_registry import DEFAULT_TASK, TASKS, TaskSpec, resolve_task_name
from clearcbm.data.volumes.settings import MAX_CROP_MM, MIN_CROP_MM, WINDOW_NAMES, normalize_window
from clearcbm.models.head_registry import DEFAULT_HEAD, HEADS
from clearcbm.utils.errors import InputError, format_list, format_option

DEFAULT_BACKBONE = "vit_small_patch14_dinov2.lvd142m"
COVERAGE_MODES = ("auto", "balanced", "marginal", "per-class")
PRECISIONS = ("auto", "fp32")
OPTION_GROUPS = ("model", "images", "fine-tuning", "papers")  # the headings of --help, in order
DEFAULT_MAXIMUM = 1e9


class ConceptMethod(NamedTuple):
    """How a value of `concept_training` learns from rows that lack an annotation."""

    uses_class_prior: bool = False  # the concept's frequency in the row's class
    uses_neighbors: bool = False  # pseudo-labels from the nearest annotated rows
    uses_sant_modules: bool = False  # SANT-CBM's mixture weights and structural loss


CONCEPT_METHODS = {
    "auto": ConceptMethod(uses_class_prior=True),
    "supervised": ConceptMethod(),
    "knn": ConceptMethod(uses_neighbors=True),
    "sant": ConceptMethod(uses_neighbors=True, uses_sant_modules=True),
}


def _declare_option(default: Any, group: str, description: str, kind: type | None = None, **constraints: Any) -> Any:
    """Return a dataclass field. `constraints` are `choices`, or `minimum` and optionally `maximum`."""
    metadata = {"group": group, "help": description, "kind": kind or type(default), **constraints}
    return field(default=default, metadata=metadata)


# Only `FitOptions` gets every generated method, because compiling them adds to the start-up time of each command.
@dataclass(frozen=True, kw_only=True, init=False, repr=False, eq=False)
class _Options:
    """Validates every field on construction, and casts it to its declared type."""

    def __post_init__(self) -> None:
        for option in fields(self):
            value = getattr(self, option.name)
            if value is not None or option.default is not None:
                object.__setattr__(self, option.name, _validate_option(option.name, value, option.metadata))


@dataclass(frozen=True, kw_only=True, init=False, repr=False, eq=False)
class _TaskOptions(_Options):
    """The options that both head training and calibration depend on."""

    task: str = _declare_option(
        DEFAULT_TASK,
        "model",
        "one class for a case, an ordered grade, or several yes/no labels",
        choices=TASKS.keys(),
    )
    order: str | tuple[str, ...] | None = _declare_option(
        None, "model", "an ordinal label's grades from lowest to highest, as A,B,C (default: numeric order)", str
    )
    head: str = _declare_option(
        DEFAULT_HEAD,
        "model",
        "the second stage; clpc is the paper's, and checklist gives integer points",
        choices=HEADS.keys(),
    )
    checklist: str | None = _declare_option(
        None, "model", "a TOML file of points to use as the head, instead of learning them", str
    )
    positive: str | tuple[str, ...] | None = _declare_option(
        None, "model", "the classes or labels that must not be missed, as A,B: each case gets a referral", str
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "task", resolve_task_name(self.explicit_task, self.order))
        for name, spec in HEADS.items():
            if spec.implied_by is None or (value := getattr(self, spec.implied_by)) is None:
                continue
            if self.head not in (DEFAULT_HEAD, name):
                raise InputError(
                    f"{format_option(spec.implied_by, value)} selects the {name} head: "
                    f"remove {format_option('head', self.head)}"
                )
            object.__setattr__(self, "head", name)
        if HEADS[self.head].requires_positive and self.positive is None:
            raise InputError(
                f"{format_option('head', self.head)} scores the positive classes against the rest: "
                f"add {format_option('positive')} with the classes that require referral, "
                f"such as {format_option('positive', 'melanoma')}"
            )

    @property
    def explicit_task(self) -> str | None:
        """`task`, or None for the default, which leaves the choice to `order` or to the table's codebook."""
        return None if self.task == DEFAULT_TASK else self.task

    @property
    def task_spec(self) -> TaskSpec:
        return TASKS[self.task]


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class CalibrationOptions(_TaskOptions):
    """The targets of the prediction sets, of abstention and of referral."""

    sensitivity: float | None = _declare_option(
        None,
        "model",
        "the fraction of positive cases that must be referred (default: 0.95)",
        float,
        minimum=0.5,
        maximum=0.9999,
    )
    confidence: float = _declare_option(
        0.95, "model", "the probability that a set contains the true class", minimum=0.5, maximum=0.9999
    )
    coverage: str = _declare_option(
        "auto",
        "model",
        "marginal guarantees the confidence overall, and per-class for each class; balanced is marginal with a "
        "class-conditional threshold too; auto is balanced, or the paper's marginal for --head clpc",
        choices=COVERAGE_MODES,
    )
    false_alarms: float = _declare_option(
        0.01, "model", "the fraction of in-distribution images to abstain on; 0: none", minimum=0, maximum=0.2
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.coverage == "auto":
            object.__setattr__(self, "coverage", HEADS[self.head].default_coverage)
        if self.sensitivity is not None and self.positive is None:
            raise InputError(
                f"{format_option('sensitivity', self.sensitivity)} applies to the positive classes: "
                f"name them with {format_option('positive')}"
            )


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class HeadOptions(_TaskOptions):
    """How the head is trained."""

    residual: bool = _declare_option(
        False, "model", "add what the image says about the class beyond the concepts, as a term of its own"
    )
    strategy: str = _declare_option(
        "sequential", "model", "how the two stages are trained", choices=("sequential", "independent", "joint")
    )
    seed: int = _declare_option(0, "model", "for splits, folds and training", minimum=0, maximum=2**31 - 1)
    solver: str = _declare_option(
        "exact", "papers", "for --head clpc: exact, or the paper's Adam", choices=("exact", "relaxed")
    )
    sparsity: float = _declare_option(0.001, "papers", "CLPC's lambda_s", minimum=0)
    binarisation: float = _declare_option(0.01, "papers", "CLPC's lambda_b", minimum=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.residual and not HEADS[self.head].supports_residual:
            selector = "checklist" if self.checklist else "head"
            raise InputError(
                f"{format_option('residual', True)} cannot be used with "
                f"{format_option(selector, getattr(self, selector))}: that head decides from its listed concepts "
                "alone, with weights that cannot be refitted beside a residual. Remove one of the two"
            )


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class ConceptOptions(HeadOptions):
    """How the concept predictor is trained. The joint strategy trains a head with it, so it has the head's options."""

    concept_training: str = _declare_option(
        "auto",
        "model",
        "how concepts are learned where annotations are missing",
        choices=tuple(CONCEPT_METHODS),
    )
    concept_weight: float = _declare_option(1.0, "papers", "lambda of joint training; 0 is a black box", minimum=0)
    neighbours: int = _declare_option(3, "papers", "annotated images per pseudo-label", minimum=1)
    pseudo_weight: float = _declare_option(0.5, "papers", "SANT-CBM's lambda_u", minimum=0)
    structure_weight: float = _declare_option(
        0.3, "papers", "SANT-CBM's lambda_s; 0 disables the structural loss", minimum=0
    )
    denoise: bool = _declare_option(True, "papers", "SANT-CBM's mixture weights")
    reference: str | None = _declare_option(
        None, "papers", "a CSV of concept pairs and their correlation, for R_ref", str
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.reference and self.concept_training != "sant":
            raise InputError(
                f"{format_option('reference', self.reference)} is only used by SANT-CBM: "
                f"add {format_option('concept_training', 'sant')}"
            )

    @property
    def concept_method(self) -> ConceptMethod:
        return CONCEPT_METHODS[self.concept_training]


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class EncoderOptions(_Options):
    """How images become embeddings."""

    backbone: str = _declare_option(DEFAULT_BACKBONE, "images", "a timm model's name, or a directory saved by timm")
    image_size: int | None = _declare_option(
        None,
        "images",
        "side in pixels (default: 224, or less if that is as accurate on a large table)",
        int,
        minimum=28,
        maximum=2048,
    )
    window: str | tuple[float, float] | None = _declare_option(
        None,
        "images",
        f"the values shown as black and white, as --window=LOW,HIGH, or one of {', '.join(WINDOW_NAMES)} "
        "(default: chosen from the header or the values)",
        str,
    )
    crop_mm: float | None = _declare_option(
        None,
        "images",
        "the side in mm of the cube round a volume's region, or round its centre (default: chosen from the volumes)",
        float,
        minimum=MIN_CROP_MM,
        maximum=MAX_CROP_MM,
    )
    device: str = _declare_option("auto", "images", "auto, cpu, cuda, cuda:N or mps")
    precision: str = _declare_option("auto", "images", "auto uses bf16 where the hardware has it", choices=PRECISIONS)
    skip_unreadable: bool = _declare_option(False, "images", "list and exclude images that cannot be read")


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class FinetuneOptions(ConceptOptions, EncoderOptions):
    """How the backbone is fine-tuned. That runs the encoder, and minimizes the concept predictor's loss."""

    finetune: bool = _declare_option(False, "fine-tuning", "train the backbone too")
    finetune_blocks: int = _declare_option(4, "fine-tuning", "how many of its last blocks; 0: all of it", minimum=0)
    epochs: int = _declare_option(3, "fine-tuning", "the maximum number of epochs", minimum=1)
    learning_rate: float = _declare_option(1e-4, "fine-tuning", "the peak learning rate", minimum=0, maximum=1)
    augment: str = _declare_option(
        "turn",
        "fine-tuning",
        "shifts, with flips and quarter turns or only mirroring",
        choices=("turn", "mirror", "none"),
    )
    batch_size: int = _declare_option(16, "fine-tuning", "images per step, over all processes", minimum=2)


@dataclass(frozen=True, kw_only=True)
class FitOptions(FinetuneOptions, CalibrationOptions):
    """The options of every stage, for the code that runs the stages in order."""

    folds: int | None = _declare_option(
        None, "model", "cross-validate in N folds, and train on all rows but test", int, minimum=2, maximum=20
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.task_spec.has_several_labels:
            self._reject_single_class_options()
        if self.folds and self.finetune:
            raise InputError(
                f"{format_option('folds', self.folds)} cannot be used with {format_option('finetune', True)}: the "
                "backbone would be trained on the rows that each fold holds out. Remove one of the two"
            )

    def _reject_single_class_options(self) -> None:
        task = format_option("task", self.task)
        if HEADS[self.head].requires_positive:
            raise InputError(
                f"a {self.head} scores one outcome, so it cannot be used with {task}: fit one model for each label"
            )
        if self.strategy == "joint":
            raise InputError(
                f"{format_option('strategy', self.strategy)} fits the concept predictor to one head, and with {task} "
                "every label shares it: remove one of the two"
            )


def _validate_option(keyword: str, value: object, metadata: Mapping[str, Any]) -> object:
    """Return `value` cast to the option's type. Raise `InputError` if it violates the constraints in `metadata`."""
    if keyword == "window":
        return normalize_window(value)
    if keyword == "order" and isinstance(value, str):
        return split_items(value)
    if keyword in ("positive", "order") and not isinstance(value, str):
        return tuple(map(str, value if isinstance(value, Iterable) else [value]))
    cast_value = _cast_value(value, metadata["kind"])
    if cast_value is None and keyword == "backbone":
        raise InputError(
            f"{format_option(keyword)} must be a timm name, a directory or a torch.nn.Module, not a "
            f"{type(value).__name__}. For any other network, pass its embeddings as {format_option('features')}"
        )
    if cast_value is None:
        raise InputError(f"{format_option(keyword)} must be of type {metadata['kind'].__name__}, not {value!r:.80}")
    if "choices" in metadata and cast_value not in metadata["choices"]:
        choices = format_list(metadata["choices"])
        raise InputError(f"{format_option(keyword, cast_value)} is invalid: choose from {choices}")
    minimum, maximum = metadata.get("minimum"), metadata.get("maximum")
    if minimum is not None and not minimum <= cast_value <= (maximum or DEFAULT_MAXIMUM):
        valid_range = f"between {minimum} and {maximum}" if maximum else f"{minimum} or more"
        raise InputError(f"{format_option(keyword, cast_value)} is out of range: it must be {valid_range}")
    return cast_value


def _cast_value(value: object, kind: type) -> Any:
    """Return `value` as `kind`, or None if the cast is lossy, as for 1.5 to int or a network to str."""
    if kind is str:
        return str(value) if isinstance(value, str | PathLike) else None
    try:
        cast_value = kind(value)
    except (TypeError, ValueError):
        return None
    return cast_value if cast_value == value else None
