// The state store: the current case, and the events that the panels subscribe to.
// A case's image and text appear together, and a late response for a previous case is discarded.

import { fetchJson, postJson } from "./api-client.js";
import * as caseList from "./case-list.js";
import { createButton, createElement, getElement, setChildren, setStatus, showError } from "./dom.js";
import { clearImages, loadCaseImages, prefetchCase } from "./image-pager.js";
import { formatCaseTitle, model } from "./schema.js";
import { getSessionParameters, markRevealed } from "./session.js";

export const DEBOUNCE_MS = 500;

const listeners = {
  open: [], // the state was reset for another case, which has not loaded yet
  load: [], // the case's first view and its image have arrived
  render: [], // the view, the what-if or the selected class changed
  caseReplaced: [], // the case's file changed on the server, so the case list is stale
};

/** A new object for each opened case, so that an asynchronous task detects navigation by comparing identity. */
export let currentCase = createCaseState(null);

function createCaseState(id) {
  return {
    id,
    view: null, // the saved state from the server; null while loading
    pendingView: null, // a view that arrived before the initial load completed
    // The latest event when the case was opened. A save does not override later events, which may have gone unnoticed.
    lastSeenEventId: null,
    whatIf: null, // {interventions, view} while the reader tries unsaved interventions
    contrastClass: null,
    selectedClass: null, // selected, but not yet recorded
    selectedLabels: {}, // the same for a multilabel model: {field: value}
    nextCaseId: null, // prefetched in annotation mode
    pendingSaves: [],
    isRecording: false,
    hasLoadError: false,
    debounceDeadline: 0,
  };
}

export const subscribe = (eventName, listener) => listeners[eventName].push(listener);
const emitEvent = (eventName) => Promise.all(listeners[eventName].map((listener) => listener(currentCase)));

export const isCaseLoaded = () => Boolean(currentCase.view && !currentCase.view.case?.error);

export const getCaseParameters = (caseId = currentCase.id) => ({
  ...getSessionParameters(caseId),
  against: caseId === currentCase.id ? currentCase.contrastClass : null,
});

export async function openCase(caseId) {
  // Blurring commits a number input to the case in which it was typed.
  if (document.activeElement?.closest("#panel")) document.activeElement.blur();
  const caseState = resetState(caseId);
  history.replaceState(null, "", `#${caseId}`);
  caseList.selectEntry(caseId);
  setTitle(caseList.getEntry(caseId));
  setPlaceholder("Loading…");
  try {
    const imagesPromise = model.images ? loadCaseImages(caseId) : null;
    imagesPromise?.catch(() => {}); // it is not awaited if the view fails, or the case is unreadable
    const view = await fetchJson(`cases/${caseId}`, getCaseParameters());
    const showImages = view.case?.error ? null : await imagesPromise;
    if (caseState !== currentCase) return;
    setTitle(view.entry); // the list lacks a new upload if its refresh failed
    showImages?.();
    applyView(caseState.pendingView?.revision > view.revision ? caseState.pendingView : view, { isInitial: true });
    getElement("panel-body").scrollTop = 0;
    emitEvent("load");
    prefetchAdjacentImages();
  } catch (error) {
    if (caseState === currentCase) await handleLoadError(error);
  }
}

/** Open the next case of the list if `direction` is 1, or the previous one if it is -1. */
export async function openAdjacentCase(direction) {
  const entry = caseList.getAdjacentEntry(direction);
  if (entry) await openCase(entry.id);
}

export function closeCase(placeholderText) {
  resetState(null);
  setTitle(null);
  setPlaceholder(placeholderText);
}

/** Update the case list from `view`, and the panels too if it is a view of the current case. */
export function applyView(view, { isInitial = false } = {}) {
  const isCurrent = view.entry.id === currentCase.id;
  if (isCurrent && currentCase.view?.revision > view.revision) return;
  caseList.updateEntries([view.entry]);
  if (!isCurrent) return;
  if (!currentCase.view && !isInitial) {
    currentCase.pendingView = view;
    return;
  }
  currentCase.view = view;
  currentCase.lastSeenEventId ??= view.seen;
  currentCase.contrastClass ??= view.explained_label; // an intervention must not switch the explanation's label
  if (view.case?.error) return setPlaceholder(`${view.entry.image} could not be read: ${view.case.error}`);
  if (view.case) markRevealed(currentCase.id);
  setPlaceholder(null);
  renderCase();
}

export async function refreshCase() {
  const caseState = currentCase;
  try {
    const view = await fetchJson(`cases/${caseState.id}`, getCaseParameters());
    if (caseState !== currentCase) return;
    applyView(view);
    if (currentCase.whatIf) await extendWhatIf({});
  } catch (error) {
    if (caseState === currentCase && error.isPermanent) await handleLoadError(error);
  }
}

/** Explain the case against the class `name`, or for the label `name` of a multilabel model. */
export function selectContrast(name) {
  currentCase.contrastClass = name;
  currentCase.whatIf = null;
  return refreshCase();
}

/** Discard the class or the labels that are selected, but not yet recorded. */
export function clearSelection() {
  currentCase.selectedClass = null;
  currentCase.selectedLabels = {};
}

/** Add `interventions` to the what-if, starting one if necessary. Nothing is saved. */
export async function extendWhatIf(interventions) {
  const caseState = currentCase;
  const previousWhatIf = caseState.whatIf;
  const whatIf = {
    interventions: { ...previousWhatIf?.interventions, ...interventions },
    view: previousWhatIf?.view ?? caseState.view,
  };
  caseState.whatIf = whatIf;
  try {
    whatIf.view = await postJson(`cases/${caseState.id}/what-if`, getCaseParameters(), { edits: whatIf.interventions });
  } catch (error) {
    if (caseState.whatIf === whatIf) caseState.whatIf = previousWhatIf;
    showError(`That could not be tried. ${error.message}`);
  }
  if (caseState === currentCase) renderCase();
}

export function endWhatIf() {
  currentCase.whatIf = null;
  renderCase();
}

/** Render all panels, and scroll so that the focused element keeps its position on the screen. */
export function renderCase() {
  if (!isCaseLoaded()) return;
  const anchor = document.activeElement?.closest("#panel-body *");
  const previousTop = anchor?.getBoundingClientRect().top;
  emitEvent("render");
  if (anchor?.isConnected) getElement("panel-body").scrollTop += anchor.getBoundingClientRect().top - previousTop;
}

/** Ignore the A key for DEBOUNCE_MS, so that a double tap does not confirm a view that the first tap displayed. */
export function startDebounce() {
  currentCase.debounceDeadline = performance.now() + DEBOUNCE_MS;
}

/** End the debounce interval, because selecting a class or a value shows that the reader has seen the case. */
export function cancelDebounce() {
  currentCase.debounceDeadline = 0;
}

/** Return false during the debounce interval and restart it: a remote desktop sends a held key as separate taps. */
export function acceptConfirmation() {
  if (performance.now() >= currentCase.debounceDeadline) return true;
  startDebounce();
  setStatus("A second A was ignored, as this view had only just appeared.");
  return false;
}

function resetState(caseId) {
  currentCase = createCaseState(caseId);
  clearImages();
  emitEvent("open");
  return currentCase;
}

function prefetchAdjacentImages() {
  for (const entry of [caseList.getAdjacentEntry(1), caseList.getAdjacentEntry(-1)]) {
    if (entry && entry.state !== "unreadable") prefetchCase(entry.id);
  }
}

function setTitle(entry) {
  getElement("case-title").textContent = entry ? formatCaseTitle(entry) : "";
  getElement("case-title").title = entry?.image ?? "";
}

/** Show `text` and `controls` instead of the case. If `text` is null, show the case. */
function setPlaceholder(text, ...controls) {
  getElement("case-view").classList.toggle("has-placeholder", text !== null);
  getElement("placeholder").hidden = text === null;
  setChildren(getElement("placeholder"), text && createElement("p", {}, text), ...controls);
}

async function handleLoadError(error) {
  const caseState = resetState(currentCase.id);
  const successorId = error.body?.successor;
  caseState.hasLoadError = true;
  const retryButton = createButton("Try again", () => openCase(caseState.id));
  setPlaceholder(`This case cannot be shown. ${error.message}`, retryButton);
  if (!successorId) return;
  showError(error.message);
  await emitEvent("caseReplaced");
  if (caseState === currentCase) await openCase(successorId);
}
