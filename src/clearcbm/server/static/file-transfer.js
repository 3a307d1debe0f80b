// Upload of images by file picker or drag and drop, removal of uploads, and download of the export.

import { NO_TIMEOUT, buildUrl, fetchJson, sendRequest } from "./api-client.js";
import * as caseList from "./case-list.js";
import { createElement, getElement, setStatus, showConfirmDialog, showError } from "./dom.js";
import { hasFailedSaves, waitForSaves } from "./save-queue.js";
import { formatCaseTitle, model } from "./schema.js";
import { getSessionParameters } from "./session.js";
import { closeCase, currentCase, openCase, subscribe } from "./store.js";
import { refreshCaseList } from "./sync.js";
import { buildForm, groupFiles } from "./upload-forms.js";

export const NO_CASES_TEXT = model.images
  ? "There are no cases yet. Drop images here to add them."
  : "There are no cases.";
const UNSAVED_WARNING = "Some of your work is not saved, so it is not in the export. Retry it first.";

const canUpload = model.images && !model.annotating;
const fileInput = getElement("file-input");

/** Upload `files`, and open the last new case unless the reader has navigated meanwhile. */
async function uploadFiles(files) {
  const caseState = currentCase;
  const errorMessages = [];
  let lastView = null;
  for (const images of await groupFiles(files)) {
    const { name } = images[0].files[0];
    setStatus(`Adding ${name}…`);
    try {
      const request = { method: "POST", body: buildForm(images), ...NO_TIMEOUT };
      lastView = await fetchJson("cases", getSessionParameters(), request);
    } catch (error) {
      errorMessages.push(`${name} was not added. ${error.message}`);
    }
  }
  setStatus("");
  if (errorMessages.length) showError(errorMessages.join("\n"));
  if (!lastView) return;
  await refreshCaseList();
  if (caseState === currentCase) await openCase(lastView.entry.id);
}

async function removeUpload() {
  const { entry, steps: eventCount } = currentCase.view;
  const message = `The store's copy of ${formatCaseTitle(entry)} will be deleted, for every reader.`;
  const warnings = eventCount > 0 ? ["Its readings and decisions will be left out of the export."] : [];
  if (!(await showConfirmDialog("Remove this upload?", message, "Remove", warnings))) return;
  const nextEntry = caseList.getAdjacentEntry(1) ?? caseList.getAdjacentEntry(-1);
  try {
    await sendRequest(`cases/${entry.id}`, {}, { method: "DELETE" });
  } catch (error) {
    return showError(`${formatCaseTitle(entry)} was not removed. ${error.message}`);
  }
  setStatus(`Removed ${formatCaseTitle(entry)}.`);
  closeCase(NO_CASES_TEXT);
  if (nextEntry) openCase(nextEntry.id);
  await refreshCaseList();
}

function handleDragEvent(event) {
  event.preventDefault();
  document.body.classList.toggle("drag-over", canUpload && event.type === "dragover");
  if (canUpload && event.type === "drop") uploadFiles([...event.dataTransfer.files]);
}

/** Show what the export replaces and omits, and download it after confirmation. */
async function exportTable() {
  getElement("export-button").disabled = true;
  setStatus("Preparing the export…");
  try {
    await waitForSaves();
    const { summary, notes } = await fetchJson("export/notes", {}, NO_TIMEOUT); // a large table can be slow
    setStatus("");
    const warnings = hasFailedSaves() ? [UNSAVED_WARNING, ...notes] : notes;
    const isConfirmed = await showConfirmDialog("Export a table for fit", summary, "Download", warnings);
    if (isConfirmed) createElement("a", { href: buildUrl("export"), download: "" }).click();
  } catch (error) {
    showError(`Nothing was exported. ${error.message}`);
  }
  setStatus("");
  getElement("export-button").disabled = false;
}

getElement("upload-button").hidden = !canUpload;
getElement("upload-button").onclick = () => fileInput.click();
fileInput.onchange = () => {
  uploadFiles([...fileInput.files]);
  fileInput.value = "";
};
document.ondragover = document.ondragleave = document.ondrop = handleDragEvent;
getElement("remove-upload").onclick = removeUpload;
getElement("export-button").onclick = exportTable;
subscribe("open", () => (getElement("remove-upload").hidden = true));
subscribe("load", ({ view }) => (getElement("remove-upload").hidden = !view.uploaded));
