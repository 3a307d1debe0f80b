// Class selection, the recording of a decision, discrepancies between readers or with the table, and the history.
// A selected class persists until the reader changes it or leaves the case.

import {
  createButton,
  createElement,
  createOption,
  createPlaceholderOption,
  getElement,
  ignoreDoubleClick,
  setChildren,
  setStatus,
} from "./dom.js";
import { getSelectedLabels } from "./label-panel.js";
import { replaceTableValue, resolveConflict, saveDecision, undoEvent, waitForFieldSaves } from "./save-queue.js";
import {
  DECISION_FIELDS,
  LABEL_FIELD,
  formatFieldName,
  formatFields,
  formatValue,
  formatValues,
  getField,
  hasConflict,
  model,
} from "./schema.js";
import { reader } from "./session.js";
import {
  acceptConfirmation,
  cancelDebounce,
  currentCase,
  isCaseLoaded,
  openAdjacentCase,
  renderCase,
  startDebounce,
  subscribe,
} from "./store.js";

const MAX_CLASS_BUTTONS = 12;
// A grade that is a digit has its own key. Otherwise 1 would select the grade 0.
const HAS_DIGIT_GRADES = model.ordered && model.classes.every((label) => /^\d$/.test(label));
const SHORTCUT_DIGITS = HAS_DIGIT_GRADES ? model.classes.join("") : "1234567890";
const ANONYMOUS_READER = "unnamed"; // the reader of events from an API client or a migrated store
const TIME_FORMAT = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });

const classControls =
  model.classes.length > MAX_CLASS_BUTTONS ? [createClassSelect()] : model.classes.map(createClassButton);

function createClassButton(label, index) {
  const showsKey = !HAS_DIGIT_GRADES && index < SHORTCUT_DIGITS.length;
  const shortcut = showsKey && createElement("kbd", { ariaHidden: true }, SHORTCUT_DIGITS[index]);
  const properties = { type: "button", value: label, onclick: () => selectClass(label) };
  return createElement("button.class-button", properties, shortcut, label);
}

/** Create a select with type-ahead. It blurs after a pointer selection, so that A records instead of searching. */
function createClassSelect() {
  const options = [createPlaceholderOption("Choose a class"), ...model.classes.map((label) => createOption(label))];
  const select = createElement("select", { ariaLabel: "Diagnosis" }, ...options);
  let isKeyboardInput = false;
  select.onkeydown = () => (isKeyboardInput = true);
  select.onpointerdown = () => (isKeyboardInput = false);
  select.onchange = () => {
    selectClass(select.value);
    if (!isKeyboardInput) select.blur();
  };
  return select;
}

/** Return the class that A would record. A decision that another reader saves meanwhile does not change it. */
function getSelectedClass() {
  const { view, selectedClass, lastSeenEventId } = currentCase;
  const field = getField(view, LABEL_FIELD);
  const readerDecision = field.claims.findLast((claim) => claim.reader === reader.name)?.value;
  const wasDecided = field.claims.some((claim) => claim.id <= lastSeenEventId);
  return selectedClass ?? readerDecision ?? (wasDecided ? field.value : view.preselected) ?? null;
}

function selectClass(label) {
  if (!isCaseLoaded()) return;
  currentCase.selectedClass = label;
  cancelDebounce();
  renderCase();
}

export function selectClassByDigit(digit) {
  const control = classControls[SHORTCUT_DIGITS.indexOf(digit)];
  if (control?.matches("button")) selectClass(control.value);
}

export function focusClassControl() {
  if (!isCaseLoaded()) return;
  (classControls.find((control) => control.value === getSelectedClass()) ?? classControls[0]).focus();
}

/** Return the {field: value} that A would record, for the class or for every yes/no label; null if there is none. */
function getSelectedValues() {
  if (model.labels.length) return getSelectedLabels();
  const label = getSelectedClass();
  return label === null ? null : { [LABEL_FIELD]: label };
}

/** Return true if this reader has recorded `value` unblinded. A second read is saved even if it repeats the first. */
function isRecorded([name, value]) {
  const { view } = currentCase;
  const decision = view.history.findLast(
    (event) => event.reader === reader.name && !event.undone && name in event.values,
  );
  return getField(view, name).value === value && decision?.values[name] === value && !decision.blind;
}

/** Save the selection and open the next case. After a blind read or a conflict, stay to show the result. */
export async function recordDecision() {
  const caseState = currentCase;
  if (!isCaseLoaded() || caseState.isRecording || !acceptConfirmation()) return;
  if (caseState.whatIf) return setStatus("Nothing is recorded during a what-if. Press Esc to end it.");
  const values = getSelectedValues();
  const noun = model.labels.length ? "label" : "class";
  if (values === null) return setStatus(`Choose a ${noun} first: nothing is selected for this case.`);
  const wasBlind = caseState.view.blind;
  caseState.isRecording = true;
  const canSave = (await waitForFieldSaves()) && caseState === currentCase;
  const view = canSave && (Object.entries(values).every(isRecorded) ? caseState.view : await saveDecision(values));
  caseState.isRecording = false;
  if (!view || caseState !== currentCase) return;
  if (!wasBlind && isDecided(view)) await openAdjacentCase(1);
  startDebounce();
}

const getDecisionFields = (view) => DECISION_FIELDS.map((name) => getField(view, name));
const isDecided = (view) => Boolean(view.entry.decision) && !getDecisionFields(view).some(hasConflict);

function formatDecisionStatus(view) {
  const claims = getDecisionFields(view).flatMap((field) => field.claims);
  if (!isDecided(view)) return claims.length ? "Readers disagree." : "Not yet decided.";
  const readerNames = [...new Set(claims.map((claim) => claim.reader))];
  return `Recorded as ${view.entry.decision} by ${readerNames.join(" and ")}.`;
}

/** Format the selected `values` for the record button: the class, or how many labels have each value. */
function formatSelection(values) {
  if (LABEL_FIELD in values) return values[LABEL_FIELD];
  const countValue = (expected) => Object.values(values).filter((value) => value === expected).length;
  return ["yes", "no", "unknown"]
    .filter(countValue)
    .map((value) => `${countValue(value)} ${value}`)
    .join(", ");
}

function renderClassControls({ view }) {
  const label = getSelectedClass();
  const field = getField(view, LABEL_FIELD);
  for (const control of classControls) {
    if (control.matches("select")) control.value = label ?? "";
    else control.ariaPressed = control.value === label;
  }
  const splitSuffix = view.held_out ? `, in a ${view.held_out} row` : "";
  const tableText = field.table.length ? `The table says ${field.table.join(" and ")}${splitSuffix}.` : "";
  getElement("table-label").textContent = tableText;
}

function renderDecision({ view, whatIf }) {
  const values = getSelectedValues();
  getElement("decision-status").textContent = formatDecisionStatus(view);
  getElement("decision-status").className = isDecided(view) ? "complete" : "";
  getElement("record-label").textContent = values === null ? "Record" : `Record ${formatSelection(values)}`;
  getElement("record-button").disabled = Boolean(whatIf) || values === null;
}

function createConflictNotice({ name, claims }) {
  const heading = createElement("b", {}, `Conflict about ${formatFieldName(name)}. `);
  const claimsText = claims.map((claim) => `${claim.reader} says ${formatValue(name, claim.value)}`).join("; ");
  const values = [...new Set(claims.map((claim) => claim.value))];
  return createElement(
    "div.discrepancy.conflict",
    {},
    createElement("p", {}, heading, `${claimsText}. Neither counts until one is chosen.`),
    ...values.map((value) => createButton(`Settle on ${formatValue(name, value)}`, () => resolveConflict(name, value))),
  );
}

function createTableMismatchNotice(field) {
  const { name, value, kept: tableValues } = field;
  const text =
    `For ${formatFieldName(name)}, the table says ${formatValues(name, tableValues)}. ` +
    `The export keeps that, with ${formatValue(name, value)} beside it.`;
  const replaceButton = createButton("Replace it…", () => replaceTableValue(field));
  return createElement("div.discrepancy", {}, createElement("p", {}, text), replaceButton);
}

const hasTableMismatch = (field) => field.kept.length > 0;

export function replaceFirstTableMismatch() {
  const field = isCaseLoaded() && currentCase.view.fields.find(hasTableMismatch);
  if (field) replaceTableValue(field);
}

function renderDiscrepancies({ view }) {
  setChildren(
    getElement("discrepancies"),
    ...view.fields.filter(hasConflict).map(createConflictNotice),
    ...view.fields.filter(hasTableMismatch).map(createTableMismatchNotice),
  );
}

function createHistoryItem(entry, event) {
  const replacementSuffix = event.replaces.length ? `, replacing the table's ${event.replaces.join(" and ")}` : "";
  const description = formatFields(event.values) + replacementSuffix;
  const time = TIME_FORMAT.format(new Date(event.time));
  const metadata = [event.reader, time, event.blind && "blind", event.undone && "undone"].filter(Boolean);
  const canUndo = !event.undone && [reader.name, ANONYMOUS_READER].includes(event.reader);
  const summary = createElement(
    "span",
    {},
    createElement(event.undone ? "s" : "span", {}, description),
    createElement("small.muted", {}, metadata.join(" · ")),
  );
  const undoButton = canUndo && createButton("Undo", () => undoEvent(entry, event.id, description));
  return createElement("li", {}, summary, undoButton);
}

function renderHistory({ view }) {
  getElement("history-section").hidden = !view.history.length;
  setChildren(getElement("history"), ...view.history.toReversed().map((event) => createHistoryItem(view.entry, event)));
}

if (!model.annotating && !model.labels.length) {
  setChildren(getElement("classes"), ...classControls);
  subscribe("render", renderClassControls);
}
if (!model.annotating) {
  getElement("record-button").onclick = ignoreDoubleClick(recordDecision);
  subscribe("render", renderDecision);
}
subscribe("render", renderDiscrepancies);
subscribe("render", renderHistory);
