// The FIFO queue of writes, the actions that add to it, and undo.
// A failed save is reported and kept for a retry, and does not block later saves.

import { postJson } from "./api-client.js";
import { setStatus, showConfirmDialog, showError } from "./dom.js";
import {
  DECISION_FIELDS,
  LABEL_FIELD,
  formatCaseTitle,
  formatFieldName,
  formatFields,
  formatValue,
  formatValues,
  getField,
  hasConflict,
} from "./schema.js";
import { generateRandomHex, storeReaderName, tabStorage } from "./session.js";
import {
  applyView,
  cancelDebounce,
  clearSelection,
  currentCase,
  extendWhatIf,
  getCaseParameters,
  isCaseLoaded,
  openCase,
  renderCase,
} from "./store.js";

const MAX_UNDO_DEPTH = 200;

const failedSaveMessages = new Map(); // error elements, keyed by case id and job key
let queueTail = Promise.resolve();
let pendingTaskCount = 0;

export const hasFailedSaves = () => failedSaveMessages.size > 0;

/** Run `task` after all earlier tasks have settled, and resolve to its result. */
function enqueueTask(task) {
  pendingTaskCount += 1;
  const result = queueTail.then(task).finally(() => (pendingTaskCount -= 1));
  queueTail = result.catch(() => {});
  return result;
}

export const waitForSaves = () => enqueueTask(() => {});

function enqueueSave(job) {
  setStatus("Saving…");
  storeReaderName();
  return enqueueTask(() => sendSave(job));
}

/**
 * Post `job`, and resolve to the case's new view, or to null on failure.
 * A job has `entry`, `action`, `parameters`, `body`, `description`, `onSaved(view)` and a `key`, which identifies the
 * field or event that it changes.
 */
async function sendSave(job) {
  const { entry, description } = job;
  const failureKey = `${entry.id} ${job.key}`;
  discardFailedSave(failureKey); // otherwise its retry would overwrite this newer value
  job.requestId ??= generateRandomHex(12);
  let view;
  try {
    view = await postJson(`cases/${entry.id}/${job.action}`, { ...job.parameters, request: job.requestId }, job.body);
  } catch (error) {
    const text = `Not saved for ${formatCaseTitle(entry)}: ${description}. ${error.message}`;
    const actions = { Retry: () => enqueueSave(job), Discard: () => discardFailedSave(failureKey) };
    if (error.isPermanent) showError(text);
    else failedSaveMessages.set(failureKey, showError(text, actions));
    setStatus("");
    return null;
  }
  job.onSaved(view);
  return view;
}

function discardFailedSave(failureKey) {
  failedSaveMessages.get(failureKey)?.remove();
  failedSaveMessages.delete(failureKey);
}

/** Save an event for the current case, which must be loaded. */
function saveEvent(action, body, fieldName, description, extraParameters = {}) {
  const { entry } = currentCase.view;
  const parameters = { ...getCaseParameters(), seen: currentCase.lastSeenEventId, ...extraParameters };
  const onSaved = (view) => {
    if (view.event) pushUndoItem(entry, view.event, description);
    applyView(view);
    setStatus(`Saved for ${formatCaseTitle(entry)}: ${description}.${formatDiscrepancy(getField(view, fieldName))}`);
  };
  return enqueueSave({ entry, action, parameters, body, description, onSaved, key: fieldName });
}

function formatDiscrepancy(field) {
  if (field && hasConflict(field)) return " It conflicts with another reading, and both are kept.";
  return field?.kept.length ? ` The table keeps its own: ${formatValues(field.name, field.kept)}.` : "";
}

/** Save `value` for the concept or covariate `name`. During a what-if, add it to the what-if instead. */
export async function setFieldValue(name, value) {
  if (!isCaseLoaded()) return;
  const interventions = { [name]: value };
  if (currentCase.whatIf) return extendWhatIf(interventions);
  cancelDebounce();
  const caseState = currentCase;
  const save = saveEvent("correct", { edits: interventions }, name, formatFields(interventions));
  caseState.pendingSaves = [...caseState.pendingSaves, save];
  if (!(await save)) renderCase(); // reset the input that still shows the rejected value
  caseState.pendingSaves = caseState.pendingSaves.filter((pendingSave) => pendingSave !== save);
}

/** Resolve to true if all pending field values of the current case are saved. Otherwise the case must stay open. */
export const waitForFieldSaves = async () => (await Promise.all(currentCase.pendingSaves)).every(Boolean);

/** Return the request body for `values`, which are {field: value} for the class or for yes/no labels. */
const createDecisionBody = (values) => (LABEL_FIELD in values ? { label: values[LABEL_FIELD] } : { labels: values });

export const saveDecision = (values) =>
  saveEvent("decide", createDecisionBody(values), LABEL_FIELD, formatFields(values));

export const saveFinishEvent = () => saveEvent("finish", {}, null, formatFields({}));

/** Resolve the conflict in field `name` to `value`. The other readers' events stay in the history. */
export function resolveConflict(name, value) {
  if (!isCaseLoaded()) return;
  const values = { [name]: value };
  const isDecision = DECISION_FIELDS.includes(name);
  const [action, body] = isDecision ? ["decide", createDecisionBody(values)] : ["correct", { edits: values }];
  const description = `${formatFields(values)}, settling the conflict`;
  currentCase.selectedClass = null;
  delete currentCase.selectedLabels[name];
  saveEvent(action, body, name, description, { settles: true, seen: currentCase.view.seen });
}

/** After confirmation, save that the export replaces the table's value of `field` with the reader's. */
export async function replaceTableValue(field) {
  const caseState = currentCase;
  const { entry, held_out: heldOutSplit, has_splits: hasSplits } = caseState.view;
  const oldValues = field.table.filter((value) => value !== field.value);
  const change = `${formatValues(field.name, oldValues)} with ${formatValue(field.name, field.value)}`;
  const isConfirmed = await showConfirmDialog(
    `Replace the table's ${formatFieldName(field.name)}?`,
    `For ${formatCaseTitle(entry)}, the export will replace ${change}. It keeps the old value in another column.`,
    "Replace",
    getHeldOutWarnings(heldOutSplit, hasSplits),
  );
  if (!isConfirmed || caseState !== currentCase) return;
  const body = { name: field.name, old: oldValues, new: field.value };
  await saveEvent("replace", body, field.name, `replacing the table's ${change}`);
}

function getHeldOutWarnings(heldOutSplit, hasSplits) {
  const warning = "Changing it after seeing a model can flatter that model's figures.";
  if (heldOutSplit) return [`This is a ${heldOutSplit} row. ${warning}`];
  return hasSplits ? [] : [`The table has no split column, so a fit may draw this row for val or test. ${warning}`];
}

/** Undo the latest event that this tab saved, and open its case. */
export function undoLatestEvent() {
  return enqueueTask(async () => {
    if (hasFailedSaves()) return setStatus("Retry or discard what is not saved, before you undo.");
    const item = loadUndoStack().at(-1);
    if (!item) return setStatus("This tab has nothing to undo. Earlier work can be undone under History.");
    const { entry, event: eventId, what: description } = item;
    const view = await sendSave(createUndoJob(entry, eventId, description));
    if (!view && !hasFailedSaves()) removeUndoItem(eventId); // a rejected undo must not block earlier items
    if (view && view.entry.id !== currentCase.id) openCase(view.entry.id);
  });
}

export const undoEvent = (entry, eventId, description) => enqueueSave(createUndoJob(entry, eventId, description));

function createUndoJob(entry, eventId, description) {
  const parameters = { ...getCaseParameters(entry.id), event: eventId };
  const onSaved = (view) => {
    removeUndoItem(eventId);
    if (entry.id === currentCase.id) clearSelection();
    applyView(view);
    setStatus(`Undone for ${formatCaseTitle(entry)}: ${description}.`);
  };
  return { entry, action: "undo", parameters, description: `undoing ${description}`, onSaved, key: eventId };
}

const loadUndoStack = () => tabStorage.get("undoable", []);
const storeUndoStack = (items) => tabStorage.set("undoable", items.slice(-MAX_UNDO_DEPTH));

function pushUndoItem({ id, image, region, case: caseName }, eventId, description) {
  const entry = { id, image, region, case: caseName };
  storeUndoStack([...loadUndoStack(), { entry, event: eventId, what: description }]);
}

function removeUndoItem(eventId) {
  storeUndoStack(loadUndoStack().filter((item) => item.event !== eventId));
}

window.addEventListener("beforeunload", (event) => {
  if (pendingTaskCount || hasFailedSaves()) event.preventDefault();
});
