"""The result of `ConceptBottleneck.suggest`, with its text form."""

import numpy as np

from clearcbm.training.suggestions import SuggestionResult
from clearcbm.utils.errors import format_count, format_list

MAX_LISTED_NAMES = 12


class Suggestions(SuggestionResult):
    """The result of `ConceptBottleneck.suggest`. It prints as three lists.

    Attributes
    ----------
    annotate : list of dict
        Training rows to annotate, in descending order of priority: `index` from 0, `row` as numbered in a spreadsheet,
        and `image`.
    recheck : list of dict
        Annotations to verify, with the further keys `concept`, `annotated`, `likely`, `doubt` and `recall`.
    doubt : array of shape (rows, concepts)
        One minus the held-out probability of each training row's annotation, and NaN elsewhere.
    not_checked : list of str
        Concepts with a value that the model predicts too unreliably to detect annotation errors.
    recheck_labels : list of dict
        Training labels to verify against their source, in descending order of `doubt`, with the further keys `label`,
        `likely`, `doubt` and `recall`. On a hard task, most are difficult cases rather than errors.
    labels_questioned : int
        The length of `recheck_labels` before it was truncated to `count`.
    label_doubt : array of shape (rows,)
        One minus the held-out probability of each training row's label. It is NaN elsewhere, and for
        `classes_not_checked`. It is not the probability that the label is wrong.
    classes_not_checked : list of str
        Classes with too few rows or too low a recall to detect label errors. With a fine-tuned backbone, all classes.
    about : dict of str to str
        The codebook's description of each concept that has one.
    """

    def __repr__(self) -> str:
        paragraphs = [self._format_annotation_candidates(), self._format_annotation_issues()]
        listed_concepts = self.about.keys() if self.annotate else {issue["concept"] for issue in self.recheck}
        descriptions = [f"  {name}: {text}" for name, text in self.about.items() if name in listed_concepts]
        if descriptions:
            paragraphs.append("\n".join(["What to look for:", *descriptions]))
        if self.not_checked:
            paragraphs.append(
                "Concepts not checked, or only in part, because the model does not see them reliably: "
                f"{format_list(self.not_checked, MAX_LISTED_NAMES)}."
            )
        paragraphs.append(self._format_label_issues())
        if self.classes_not_checked and not self.is_finetuned:
            paragraphs.append(
                "Labels not checked, because the class has too few cases or the model does not recognise it reliably: "
                f"{format_list(self.classes_not_checked, MAX_LISTED_NAMES)}."
            )
        if self.held_out_count:
            paragraphs.append(
                f"Left alone: {format_count(self.held_out_count, 'row')} held out from training. Changing those on a "
                "model's advice would flatter its figures."
            )
        return "\n\n".join(paragraphs)

    def _format_annotation_candidates(self) -> str:
        if not self.annotate:
            return "Every training row is fully annotated."
        lines = [f"  row {candidate['row']:<6} {candidate['image']}" for candidate in self.annotate]
        return "\n".join(["Annotate next:", *lines])

    def _format_annotation_issues(self) -> str:
        if not self.recheck:
            return "No annotation is questioned."
        lines = ["Annotations worth a second look. The model can be the one that is wrong, so go by the image:"]
        lines += [
            f"  row {issue['row']:<6} {issue['image']}: {issue['concept']} is annotated {issue['annotated']}. "
            f"The model, which agrees with {issue['recall']:.0%} of such annotations, sees {issue['likely']}"
            for issue in self.recheck
        ]
        return "\n".join(lines)

    def _format_label_issues(self) -> str:
        if self.is_finetuned:
            return (
                "No label is checked, because fine-tuning may have taught the backbone these very labels. To check "
                "them, use a model whose backbone is not fine-tuned."
            )
        if np.isnan(self.label_doubt).all():
            return "No label could be checked."
        if not self.recheck_labels:
            return "No label is questioned. That does not show that they are all right."
        lines = [
            "Labels to check against the source record, such as the pathology report. Where the classes are hard to "
            "tell apart, most of these will be difficult cases, not errors. Never change a label just to agree with "
            "the model:"
        ]
        lines += [
            f"  row {issue['row']:<6} {issue['image']}: labelled {issue['label']}. The model, which agrees with "
            f"{issue['recall']:.0%} of such labels, would guess {issue['likely']}"
            for issue in self.recheck_labels
        ]
        if unlisted_count := self.labels_questioned - len(self.recheck_labels):
            lines.append(f"  and {unlisted_count:,} more, which a higher --count lists")
        return "\n".join(lines)
