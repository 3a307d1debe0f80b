// The lists of concepts and covariates, the concept suggested for intervention, and the active row.
// N and P move from the active row, and an annotator's digit applies to it. It is separate from the focus, which a
// drag of the image or a click on any control moves.

import { createElement, getElement, setChildren } from "./dom.js";
import { createConceptRow, createCovariateRow } from "./field-rows.js";
import { setFieldValue } from "./save-queue.js";
import { getConcept, model, normalizeSearchText } from "./schema.js";
import { DEBOUNCE_MS, subscribe } from "./store.js";

const conceptRows = model.concepts.map((concept) => createConceptRow(concept));
const covariateRows = model.annotating ? [] : model.given.map(createCovariateRow);
const flaggedConcepts = model.concepts.filter((concept) => concept.doubt);
let suggestion = null; // {conceptName, row}
let activeRow = null;
let isPastLastRow = false; // N does not wrap around to the first concept

export const getActiveRow = () => activeRow;
export const getVisibleRows = () => [...getElement("concept-section").querySelectorAll(".concept:not([hidden])")];

export function setActiveRow(row) {
  activeRow?.classList.remove("active");
  row?.classList.add("active");
  activeRow = row;
  isPastLastRow = false;
}

export function movePastLastRow() {
  setActiveRow(null);
  isPastLastRow = true;
}

/** Activate `row` and focus it, not one of its buttons, so that a stray Enter saves nothing. */
export function focusRow(row) {
  const numberInput = model.annotating && row.querySelector(".number-input"); // in a review, a digit selects a class
  (numberInput || row).focus({ preventScroll: true });
  if (numberInput) numberInput.select();
  setActiveRow(row);
  row.scrollIntoView({ block: "nearest" });
}

/** Focus the next concept if `direction` is 1, or the previous one if it is -1. */
export function focusAdjacentRow(direction) {
  const rows = getVisibleRows();
  const index = rows.indexOf(activeRow);
  const row = index < 0 && direction < 0 ? rows.at(-1) : !isPastLastRow && rows[index + direction];
  if (row) focusRow(row);
}

/** Focus the next (`direction` 1) or previous (-1) control among a concept's values or among the classes. */
export function focusAdjacentValue(direction) {
  const container = model.annotating ? activeRow : document.activeElement.closest(".concept, .label-row, #classes");
  const controls = [...(container?.querySelectorAll(".value-button, .number-input, .class-button") ?? [])];
  const index = controls.indexOf(document.activeElement);
  controls[index < 0 ? 0 : index + direction]?.focus();
}

/** Show the row of `conceptName` as the suggestion. A row that replaces another ignores input for DEBOUNCE_MS. */
function showSuggestion(conceptName) {
  const concept = getConcept(conceptName);
  const container = getElement("suggested-concept-row");
  const hadFocus = container.contains(document.activeElement);
  const debounceDeadline = suggestion ? performance.now() + DEBOUNCE_MS : 0;
  const onChange = (value) => performance.now() >= debounceDeadline && setFieldValue(conceptName, value);
  suggestion = { conceptName, row: concept && createConceptRow(concept, onChange) };
  setChildren(container, suggestion.row?.element);
  getElement("suggested-concept").hidden = !concept;
  if (hadFocus) suggestion.row?.element.focus({ preventScroll: true });
}

function renderConcepts(caseState) {
  const { view } = caseState;
  const conceptName = view.case?.abstain ? null : view.next_question;
  if (!suggestion || suggestion.conceptName !== conceptName) showSuggestion(conceptName);
  for (const row of [...conceptRows, ...covariateRows, suggestion.row]) row?.update(caseState);
  const hasScores = view.case && !view.case.abstain;
  getElement("scores-note").hidden = !hasScores;
  getElement("reliability-details").hidden = !hasScores || !flaggedConcepts.length;
}

function filterConcepts() {
  setActiveRow(null);
  const query = normalizeSearchText(getElement("concept-search").value);
  model.concepts.forEach((concept, index) => {
    const names = [concept.name, ...concept.value_titles.map((title) => `${concept.title} ${title}`)];
    conceptRows[index].element.hidden = !names.some((name) => normalizeSearchText(name).includes(query));
  });
}

function createReliabilityNote({ title, doubt: flag }) {
  return createElement("p", {}, createElement("b", {}, `${title}, ${flag.mark}. `), flag.reason);
}

setChildren(getElement("concepts"), ...conceptRows.map((row) => row.element));
setChildren(getElement("covariates"), ...covariateRows.map((row) => row.element));
getElement("reliability-details").append(...flaggedConcepts.map(createReliabilityNote));
getElement("covariate-section").hidden = !covariateRows.length;
getElement("concept-search").oninput = filterConcepts;
getElement("concept-section").addEventListener("focusin", ({ target }) => {
  const isAnnotationByPointer = model.annotating && target.matches(".value-button:not(:focus-visible)");
  if (!isAnnotationByPointer) setActiveRow(target.closest(".concept"));
});
subscribe("open", () => {
  setActiveRow(null);
  suggestion = null;
});
subscribe("render", renderConcepts);
