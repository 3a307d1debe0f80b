// Annotation mode, which has no model: the sequence of images, entry by digit, and the learning curves.
// The active row advances automatically only to a concept that this reader has not annotated, so overwriting a value
// always requires explicit navigation to its concept.

import { fetchJson, pollForever } from "./api-client.js";
import { focusRow, getActiveRow, getVisibleRows, movePastLastRow, setActiveRow } from "./concept-panel.js";
import {
  createBar,
  createElement,
  getElement,
  ignoreDoubleClick,
  setChildren,
  setStatus,
  setTextOrHide,
  showError,
} from "./dom.js";
import { prefetchCase } from "./image-pager.js";
import { saveFinishEvent, waitForFieldSaves } from "./save-queue.js";
import {
  CASE_NOUN,
  DECISION_FIELDS,
  formatFieldName,
  formatFields,
  formatValue,
  getConcept,
  getField,
  model,
} from "./schema.js";
import { getSessionParameters, reader } from "./session.js";
import {
  acceptConfirmation,
  closeCase,
  currentCase,
  isCaseLoaded,
  openCase,
  startDebounce,
  subscribe,
} from "./store.js";

const QUALITY_POLL_INTERVAL_MS = 1500;

const finishedCaseIds = []; // in this tab, most recent last
const annotatedRows = new Set(); // since the case was opened, including values whose save is pending
let undoneEventIds = null;
let renderedCurvesJson = null;

async function fetchNextCaseId(previousCaseId) {
  return (await fetchJson("next", { ...getSessionParameters(), after: previousCaseId })).id;
}

/** Open `caseId`, or by default the case that the server schedules next. */
export async function openNextCase(caseId) {
  try {
    caseId ??= await fetchNextCaseId(currentCase.id);
  } catch (error) {
    return showError(`The next ${CASE_NOUN} could not be found. ${error.message}`);
  }
  if (caseId) await openCase(caseId);
  else closeCase(`No ${CASE_NOUN} is left to annotate. Export the table, and give it to clearcbm fit.`);
}

export function reopenLastFinishedCase() {
  if (finishedCaseIds.length) openCase(finishedCaseIds.pop());
}

/** Save the current case as finished, and open the next one. */
export async function finishCase() {
  const caseState = currentCase;
  if (!isCaseLoaded() || caseState.isRecording) return;
  document.activeElement.blur(); // commits a number input
  if (!acceptConfirmation()) return;
  caseState.isRecording = true;
  const canSave = (await waitForFieldSaves()) && caseState === currentCase;
  const view = canSave && (caseState.view.entry.finished ? caseState.view : await saveFinishEvent());
  if (view && caseState === currentCase) {
    finishedCaseIds.push(caseState.id);
    await openNextCase(caseState.nextCaseId);
    startDebounce();
  }
  caseState.isRecording = false;
}

async function prefetchNextCase(caseState) {
  caseState.nextCaseId = await fetchNextCaseId(caseState.id).catch(() => null);
  if (caseState.nextCaseId) prefetchCase(caseState.nextCaseId);
}

function renderTableRow({ view }) {
  const names = [...DECISION_FIELDS, ...model.given.map((covariate) => covariate.column)];
  const cells = names.map((name) => [name, getField(view, name).table.join(" and ") || "blank"]);
  getElement("table-row-cells").textContent = formatFields(Object.fromEntries(cells));
}

function renderCompleteness({ view }) {
  const isMissing = (field) => field.value === null && !field.table.length;
  const missingCount = model.concepts.filter((concept) => isMissing(getField(view, concept.name))).length;
  const isFinished = view.entry.finished;
  const hint = isFinished ? "" : " Leave any that you cannot judge.";
  const missingText = `${missingCount} of ${model.concepts.length} blank.${hint}`;
  const text = missingCount ? missingText : "Every concept has a value.";
  getElement("decision-status").textContent = isFinished ? `This ${CASE_NOUN} is finished. ${text}` : text;
  getElement("decision-status").className = missingCount && !isFinished ? "" : "complete";
}

function isUnannotated(row) {
  const { claims } = getField(currentCase.view, row.dataset.name);
  return !annotatedRows.has(row) && !claims.some((claim) => claim.reader === reader.name);
}

/** Activate the first unannotated concept after `row`. If there is none, further digits have no effect. */
export function advanceActiveRow(row, { movesFocus }) {
  if (!isCaseLoaded()) return;
  const rows = getVisibleRows();
  const nextRow = rows.slice(rows.indexOf(row) + 1).find(isUnannotated);
  if (nextRow) return movesFocus ? focusRow(nextRow) : setActiveRow(nextRow);
  if (movesFocus) document.activeElement.blur();
  movePastLastRow();
}

export function selectValueByDigit(digit) {
  if (!isCaseLoaded() || currentCase.isRecording) return;
  const row = getActiveRow();
  if (!row) return setStatus("No concept is marked, so that digit changed nothing. Choose one with N or P.");
  row.querySelectorAll(".value-button")[digit - 1]?.click();
}

/** Focus the active row's number input if the pressed `key` can start one of its values. */
export function focusActiveNumberInput(key) {
  const row = getActiveRow();
  const range = getConcept(row?.dataset.name)?.range;
  if (!range || currentCase.isRecording) return;
  if (key !== "-" || Math.min(...range) < 0) focusRow(row); // otherwise the minus key zooms out
}

function handleValueClick({ target, detail: clickCount }) {
  const button = target.closest(".value-button");
  if (!button) return;
  const isKeyboardInput = clickCount === 0; // the rows must not scroll under a pointer
  if (!isKeyboardInput) button.blur();
  const row = button.closest(".concept");
  annotatedRows.add(row);
  advanceActiveRow(row, { movesFocus: isKeyboardInput });
}

function handleNumberChange({ target }) {
  const row = target.closest(".concept");
  annotatedRows.add(row);
  advanceActiveRow(row, { movesFocus: false });
}

function activateFirstUnannotatedRow({ view }) {
  const row = !view.case?.error && !view.entry.finished && getVisibleRows().find(isUnannotated);
  if (!row) return;
  const isTouchScreen = matchMedia("(pointer: coarse)").matches; // its virtual keyboard would cover the image
  if (isTouchScreen || document.activeElement.matches("input, select")) setActiveRow(row);
  else focusRow(row);
}

/** After an undo, activate the row of the undone concept, so that the next digit applies to it. */
function activateUndoneRow({ view }) {
  const undoneEvents = view.history.filter((event) => event.undone && event.reader === reader.name);
  const latestEvent = undoneEventIds && undoneEvents.findLast((event) => !undoneEventIds.has(event.id));
  undoneEventIds = new Set(undoneEvents.map((event) => event.id));
  const row = latestEvent && getVisibleRows().find(({ dataset }) => Object.hasOwn(latestEvent.values, dataset.name));
  if (!row) return;
  annotatedRows.delete(row);
  focusRow(row);
}

function createCurvePoint({ annotations: annotationCount, quality }) {
  return createElement(
    "div.curve-point",
    {},
    createElement("span", {}, `from ${annotationCount}`),
    createElement("span.bar-track", {}, createBar(Math.max(quality, 0))),
    quality.toFixed(2),
  );
}

function createLearningCurve(report) {
  const { name, curve, measure: metricName, trained: trainCount, scored: testCount, guessing: baseline } = report;
  const baselineText = baseline === null ? "" : `; always guessing the commonest gives ${baseline.toFixed(2)}`;
  const caption = curve.length
    ? `${metricName} on ${testCount} scored${baselineText}.`
    : `${trainCount} to learn from, ${testCount} scored.`;
  const unseenValues = report.unseen.map((value) => formatValue(name, value)).join(", ");
  const title = createElement("b", {}, formatFieldName(name));
  return createElement(
    "div.learning-curve",
    {},
    createElement("div.heading", {}, title, createElement("span.note", {}, report.verdict)),
    ...curve.map(createCurvePoint),
    createElement("p.muted", {}, caption),
    trainCount > 0 && unseenValues && createElement("p.muted", {}, `No training ${CASE_NOUN} yet: ${unseenValues}.`),
  );
}

function renderQuality({ training: trainCount, scoring: testCount, refitting: isRefitting, problem: error, concepts }) {
  getElement("progress").textContent =
    `${trainCount.toLocaleString()} annotated for training, ${testCount.toLocaleString()} for scoring`;
  setTextOrHide(getElement("refit-status"), error ?? (isRefitting ? "updating…" : null));
  const curvesJson = JSON.stringify(concepts);
  if (curvesJson === renderedCurvesJson) return;
  renderedCurvesJson = curvesJson;
  setChildren(getElement("learning-curves"), ...concepts.map(createLearningCurve));
}

/** Poll each concept's accuracy on the held-out images. Errors are ignored, because sync.js reports an outage. */
export function startQualityPolling() {
  pollForever(() => fetchJson("quality").then(renderQuality, () => {}), QUALITY_POLL_INTERVAL_MS);
}

if (model.annotating) {
  getElement("record-label").textContent = "Finish, and go on";
  getElement("record-button").onclick = ignoreDoubleClick(finishCase);
  getElement("concepts").addEventListener("click", handleValueClick);
  getElement("concepts").addEventListener("change", handleNumberChange);
  subscribe("open", () => {
    getElement("table-row-details").open = false;
    annotatedRows.clear();
    undoneEventIds = null;
  });
  subscribe("load", prefetchNextCase);
  subscribe("load", activateFirstUnannotatedRow);
  subscribe("render", renderTableRow);
  subscribe("render", renderCompleteness);
  subscribe("render", activateUndoneRow);
}
