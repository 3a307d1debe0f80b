// The row of one concept or covariate: the predicted value, the table's value and the reader's value.
// A row is {element, update(caseState)}. It is created once, so that the focus and partial input survive a render.

import {
  createElement,
  createOption,
  createPlaceholderOption,
  createReliabilityBadge,
  ignoreDoubleClick,
  setChildren,
} from "./dom.js";
import { createHeatMapButton } from "./heat-map.js";
import { findImageIndex, getImageLabel } from "./image-pager.js";
import { setFieldValue } from "./save-queue.js";
import { formatValues, getField, hasConflict, model } from "./schema.js";

/** Create the row of `concept`. `onChange` receives each value that the reader enters. */
export function createConceptRow(concept, onChange = (value) => setFieldValue(concept.name, value)) {
  const conceptIndex = model.concepts.indexOf(concept);
  const control = concept.range ? createGradeControl(concept, onChange) : createValueButtons(concept, onChange);
  const badgeContainer = createElement("span");
  const note = createElement("span.note");
  const description = concept.about && createElement("p.description", {}, concept.about);
  const heading = createElement("div.heading", {}, createElement("b", {}, concept.title), badgeContainer, note);
  const properties = { role: "group", ariaLabel: concept.title, tabIndex: -1 };
  const element = createElement("div.concept", properties, heading, description, control.element);
  element.dataset.name = concept.name;
  let renderedState = null;

  function update({ view, whatIf }) {
    const field = getField(view, concept.name);
    const prediction = view.case?.abstain ? null : view.concepts?.[conceptIndex]; // unreliable out of distribution
    const whatIfValue = whatIf?.interventions[concept.name];
    const driverNote = prediction && formatDriverNote(concept, prediction, view.drivers);
    const state = JSON.stringify([field, prediction, driverNote, whatIfValue, view.blind]);
    if (state === renderedState && !concept.range) return; // with 100 rows, their layout dominates the render time
    renderedState = state;
    element.classList.toggle("hypothetical", whatIfValue !== undefined);
    element.classList.toggle("unscored", !view.case);
    setChildren(badgeContainer, prediction && createReliabilityBadge(concept.doubt));
    note.textContent = [driverNote, formatFieldNote(field)].filter(Boolean).join("; ");
    control.update(whatIfValue ?? field.value, prediction);
  }
  return { element, update };
}

export function createCovariateRow(covariate) {
  const { column, name, title } = covariate;
  const onChange = (value) => setFieldValue(column, value);
  const control = covariate.kind === "number" ? createNumberInput(title, onChange) : createSelect(covariate, onChange);
  const note = createElement("span.note");
  const element = createElement("div.covariate", {}, createElement("b", {}, title), note, control.element);

  function update({ view, whatIf }) {
    const field = getField(view, column);
    note.textContent = field.claims.length ? formatFieldNote(field) : "";
    control.update(whatIf?.interventions[column] ?? field.value ?? view.case?.given[name] ?? field.table[0]);
  }
  return { element, update };
}

/** Name the image that most raises the predicted value's score. An absent finding has no such image. */
function formatDriverNote({ scores, range }, { likeliest: valueIndex }, drivers) {
  const scoreName = scores.length > 1 ? scores[valueIndex] : (range || valueIndex === 1) && scores[0];
  const label = getImageLabel(findImageIndex(drivers?.[scoreName]));
  return label && `raised most by ${label}`;
}

function formatFieldNote(field) {
  const tableValues = formatValues(field.name, field.table);
  return [hasConflict(field) && "readers disagree", tableValues && `table: ${tableValues}`].filter(Boolean).join(", ");
}

function createValueButtons(concept, onChange) {
  const buttons = concept.values.map((value, index) => {
    const title = concept.value_titles[index];
    const shortcut = model.annotating && index < 9 && createElement("kbd", {}, `${index + 1}`);
    const probability = createElement("small", { title: "What the image suggests" });
    const onclick = ignoreDoubleClick(() => onChange(value));
    const properties = { type: "button", ariaLabel: `${concept.title}: ${title}`, onclick };
    return createElement("button.value-button", properties, shortcut, title, probability);
  });
  const groups = buttons.map((button, index) => {
    const hasHeatMap = model.heat_maps && (concept.scores.length > 1 || index === 1);
    return createElement("span.value-group", {}, button, hasHeatMap && createHeatMapButton(concept, index));
  });

  function update(value, prediction) {
    buttons.forEach((button, index) => {
      button.ariaPressed = concept.values[index] === value;
      button.classList.toggle("predicted", index === prediction?.likeliest);
      button.lastChild.textContent = prediction?.percents[index] ?? "";
    });
  }
  return { element: createElement("div.values", {}, ...groups), update };
}

function createGradeControl(concept, onChange) {
  const input = createNumberInput(concept.title, onChange);
  const hint = createElement("span.muted");
  const heatMapButton = model.heat_maps && createHeatMapButton(concept, 1);

  function update(value, prediction) {
    input.update(value);
    const prefix = prediction ? `the image suggests ${prediction.grade}; ` : "";
    hint.textContent = `${prefix}type from ${concept.values.join(" to ")}, then Enter`;
  }
  return { element: createElement("div.values", {}, input.element, hint, heatMapButton), update };
}

/** Create a text input. With type="number", the wheel and the arrow keys would save values that nobody typed. */
function createNumberInput(label, onChange) {
  const properties = { type: "text", inputMode: "decimal", autocomplete: "off", ariaLabel: label };
  const element = createElement("input.number-input", properties);
  let committedValue = "";
  let isTyping = false;
  element.oninput = () => (isTyping = true);
  element.onblur = () => (isTyping = false);
  element.onchange = () => {
    isTyping = false;
    if (element.value.trim()) onChange(element.value.trim());
    else element.value = committedValue; // only Undo removes a value
  };

  function update(value) {
    committedValue = value ?? "";
    if (!isTyping) element.value = committedValue;
  }
  return { element, update };
}

/** Create a select that commits a pointer selection immediately, and a keyboard selection on Enter. */
function createSelect(covariate, onChange) {
  const options = [createPlaceholderOption("not given"), ...covariate.values.map((value) => createOption(value))];
  const element = createElement("select", { ariaLabel: covariate.title }, ...options);
  let committedValue = "";
  let isNavigating = false;
  const commitValue = () => element.value && element.value !== committedValue && onChange(element.value);
  element.onpointerdown = () => (isNavigating = false);
  element.onkeydown = (event) => {
    isNavigating = event.key !== "Enter";
    if (!isNavigating) commitValue();
  };
  element.onchange = () => isNavigating || commitValue();
  element.onblur = () => (element.value = committedValue);
  return { element, update: (value) => (element.value = committedValue = value ?? "") };
}
