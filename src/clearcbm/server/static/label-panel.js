// The yes/no labels of a multilabel model: each one's prediction, the table's value and the reader's selection.
// A selection is saved only when it is recorded, for all the labels together.

import { createBar, createButton, createElement, getElement, setChildren } from "./dom.js";
import { getField, hasConflict, model } from "./schema.js";
import { reader } from "./session.js";
import { cancelDebounce, currentCase, isCaseLoaded, renderCase, selectContrast, subscribe } from "./store.js";

const VALUES = ["yes", "no", "unknown"];
const SHORTCUT_DIGITS = "123456789";

/** Return the value that A would record for `label`. One that another reader saves meanwhile does not change it. */
function getSelectedValue(label, index) {
  const { view, selectedLabels, lastSeenEventId } = currentCase;
  const field = getField(view, label.field);
  const readerValue = field.claims.findLast((claim) => claim.reader === reader.name)?.value;
  const wasDecided = field.claims.some((claim) => claim.id <= lastSeenEventId);
  const initialValue = wasDecided ? field.value : view.labels?.[index].preselected;
  return selectedLabels[label.field] ?? readerValue ?? initialValue ?? "unknown";
}

/** Return {field: value} for every label, or null if all are unknown and the reader has selected none of them. */
export function getSelectedLabels() {
  const entries = model.labels.map((label, index) => [label.field, getSelectedValue(label, index)]);
  const isEmpty = entries.every(([, value]) => value === "unknown") && !Object.keys(currentCase.selectedLabels).length;
  return isEmpty ? null : Object.fromEntries(entries);
}

function selectValue(label, value) {
  if (!isCaseLoaded()) return;
  currentCase.selectedLabels[label.field] = value;
  cancelDebounce();
  renderCase();
}

function selectNoForUnknownLabels() {
  if (!isCaseLoaded()) return;
  const unknownLabels = model.labels.filter((label, index) => getSelectedValue(label, index) === "unknown");
  for (const label of unknownLabels) selectValue(label, "no");
}

/** Cycle the label of `digit` through yes, no and unknown. The digit 0 selects no for every unknown label. */
export function selectLabelByDigit(digit) {
  if (digit === "0") return selectNoForUnknownLabels();
  const index = SHORTCUT_DIGITS.indexOf(digit);
  const label = model.labels[index];
  if (!label || !isCaseLoaded()) return;
  selectValue(label, VALUES[(VALUES.indexOf(getSelectedValue(label, index)) + 1) % VALUES.length]);
}

export const focusLabelControl = () => getElement("labels").querySelector(".class-button[aria-pressed=true]")?.focus();

async function explainLabel(label) {
  await selectContrast(label.name);
  getElement("explanation").scrollIntoView({ block: "start" });
}

function createPredictionNodes(label, { probability, percent, set, refer }) {
  const referBadge = refer && createElement("span.badge.refer", {}, "refer");
  if (!set.length) return [referBadge, "no answer"];
  return [
    createElement("span.bar-track", {}, createBar(probability)),
    createElement("b", { title: "The probability of yes" }, percent),
    createElement("span.muted", {}, `set: ${set.join(" or ")}`),
    referBadge,
    createButton("why", () => explainLabel(label), "why-button"),
  ];
}

function createLabelRow(label, index) {
  const shortcut = index < SHORTCUT_DIGITS.length && createElement("kbd", { ariaHidden: true }, SHORTCUT_DIGITS[index]);
  const buttons = VALUES.map((value) => {
    const onclick = () => selectValue(label, value);
    const properties = { type: "button", value, ariaLabel: `${label.name}: ${value}`, onclick };
    return createElement("button.class-button", properties, value);
  });
  const prediction = createElement("span.label-prediction");
  const note = createElement("span.note");
  const element = createElement(
    "div.label-row",
    { role: "group", ariaLabel: label.name },
    createElement("b", {}, shortcut, label.name),
    createElement("span.label-values", {}, ...buttons),
    createElement("div.label-details", {}, prediction, note),
  );

  function update({ view, whatIf }) {
    const field = getField(view, label.field);
    const labelView = (whatIf?.view ?? view).labels?.[index];
    const selectedValue = getSelectedValue(label, index);
    for (const button of buttons) button.ariaPressed = button.value === selectedValue;
    setChildren(prediction, ...(labelView ? createPredictionNodes(label, labelView) : []));
    const tableText = field.table.length > 0 && `table: ${field.table.join(" and ")}`;
    note.textContent = [hasConflict(field) && "readers disagree", tableText].filter(Boolean).join(", ");
  }
  return { element, update };
}

if (model.labels.length && !model.annotating) {
  const rows = model.labels.map(createLabelRow);
  setChildren(getElement("labels"), ...rows.map((row) => row.element));
  getElement("label-section").hidden = false;
  getElement("remaining-labels-button").onclick = selectNoForUnknownLabels;
  subscribe("render", (caseState) => rows.forEach((row) => row.update(caseState)));
}
