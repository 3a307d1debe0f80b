// The application. It binds the controls that belong to no panel, and opens the first case.

import "./prediction-panel.js";
import "./concept-panel.js";
import "./decision-panel.js";
import "./keyboard-shortcuts.js";
import { openNextCase, startQualityPolling } from "./annotation.js";
import { fetchJson, postJson } from "./api-client.js";
import * as caseList from "./case-list.js";
import { getElement, ignoreDoubleClick, showConfirmDialog, showError } from "./dom.js";
import { NO_CASES_TEXT } from "./file-transfer.js";
import { undoLatestEvent } from "./save-queue.js";
import { model } from "./schema.js";
import { hasGeneratedName, reader, setBlindMode, setReaderName } from "./session.js";
import { closeCase, currentCase, openAdjacentCase, openCase } from "./store.js";
import { loadCaseList, refreshCaseList, startSync } from "./sync.js";

const readerInput = getElement("reader-name");
const blindCheckbox = getElement("blind-mode");

function openCaseOrDefault(caseId) {
  if (caseList.hasEntry(caseId)) openCase(caseId);
  else if (model.annotating) openNextCase();
  else if (caseList.getFirstEntry()) openCase(caseList.getFirstEntry().id);
  else closeCase(NO_CASES_TEXT);
}

const openCaseFromUrl = () => openCaseOrDefault(location.hash.slice(1));

async function reloadCases(caseId) {
  closeCase("Loading…");
  caseList.setEntries([]); // in blind mode, the old order and badges would reveal the predictions
  if (await refreshCaseList()) openCaseOrDefault(caseId);
  else closeCase("The list of cases could not be loaded. It will appear once the server answers.");
}

async function handleBlindModeChange() {
  const caseId = blindCheckbox.checked ? null : currentCase.id;
  setBlindMode(blindCheckbox.checked);
  if (reader.isBlind) caseList.resetFilter(); // most filters use fields that are now hidden
  await reloadCases(caseId);
}

async function handleReaderChange() {
  const name = readerInput.value.trim().replace(/\s+/g, " ");
  readerInput.value = name || reader.name;
  if (!name || name === reader.name) return;
  try {
    const isSamePerson = hasGeneratedName() && (await reassignEvents(name));
    setReaderName(name, isSamePerson);
  } catch (error) {
    readerInput.value = reader.name;
    return showError(`The name was not changed. ${error.message}`);
  }
  await reloadCases(currentCase.id);
}

/** Reassign the events saved under the generated name to `name`. Resolve to false if the reader declines. */
async function reassignEvents(name) {
  const { events: eventCount } = await fetchJson("reader", { reader: reader.name });
  const title = `Was the earlier work by ${name}?`;
  const message = `Work has been saved here as ${reader.name}. Cancel leaves it under that name.`;
  if (eventCount && !(await showConfirmDialog(title, message, "Yes, it is mine"))) return false;
  await postJson("reader", { reader: reader.name }, { name });
  return true;
}

function setCaseListOpen(isOpen) {
  document.body.classList.toggle("case-list-open", isOpen);
  getElement("toggle-case-list").ariaExpanded = isOpen;
}

document.body.classList.add(model.annotating ? "annotating" : "reviewing");
document.body.classList.toggle("no-images", !model.images);
document.title = `clearcbm ${model.annotating ? "annotate" : "review"}`;
readerInput.value = reader.name;
readerInput.onchange = handleReaderChange;
blindCheckbox.checked = reader.isBlind;
blindCheckbox.onchange = handleBlindModeChange;
getElement("undo-button").onclick = ignoreDoubleClick(undoLatestEvent);
getElement("previous-case").onclick = () => openAdjacentCase(-1);
getElement("next-case").onclick = () => openAdjacentCase(1);
getElement("toggle-case-list").onclick = () => setCaseListOpen(!document.body.matches(".case-list-open"));
caseList.setClickHandler((caseId) => {
  setCaseListOpen(false);
  openCase(caseId);
});
window.onhashchange = openCaseFromUrl;

await loadCaseList();
openCaseFromUrl();
startSync();
if (model.annotating) startQualityPolling();
