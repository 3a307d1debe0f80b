// Synchronization with other readers' events and with changed files. It uses polling, which works through any proxy.

import { fetchJson, pollForever } from "./api-client.js";
import * as caseList from "./case-list.js";
import { getElement } from "./dom.js";
import { hasFailedSaves } from "./save-queue.js";
import { getSessionParameters } from "./session.js";
import { currentCase, openCase, refreshCase, subscribe } from "./store.js";

const POLL_INTERVAL_MS = 1000;

let syncedState = null; // the server's revision, case list version and model id at the last synchronization
let loadGeneration = 0; // incremented by each load, so that responses to earlier requests are discarded

export async function loadCaseList() {
  const generation = (loadGeneration += 1);
  const serverState = await fetchJson("changes"); // first, so that a change between the two requests is not lost
  const entries = await fetchJson("cases", getSessionParameters());
  if (generation !== loadGeneration) return;
  syncedState = { ...serverState, model: syncedState?.model ?? serverState.model };
  caseList.setEntries(entries);
}

/** Load the case list again, and resolve to true on success. After a failure, the next poll retries. */
export async function refreshCaseList() {
  try {
    await loadCaseList();
    return true;
  } catch {
    if (syncedState) syncedState.listing = null;
    getElement("offline").hidden = false;
    return false;
  }
}

async function syncChanges() {
  const generation = loadGeneration;
  const caseState = currentCase;
  const parameters = { ...getSessionParameters(), since: syncedState.revision, watching: caseState.id };
  const changes = await fetchJson("changes", parameters);
  if (generation !== loadGeneration) return;
  if (changes.model !== syncedState.model && !hasFailedSaves()) return location.reload();
  if (changes.listing === syncedState.listing) {
    syncedState.revision = changes.revision;
    caseList.updateEntries(changes.entries);
  } else {
    await loadCaseList();
  }
  const wasOffline = !getElement("offline").hidden;
  getElement("offline").hidden = true;
  const hasNewEvents =
    changes.entries.some((entry) => entry.id === currentCase.id) && currentCase.view?.revision < changes.revision;
  const hasFileChanged = changes.stale && caseState === currentCase && currentCase.view;
  if (currentCase.hasLoadError && wasOffline) openCase(currentCase.id);
  else if (hasNewEvents || hasFileChanged) await refreshCase();
}

export function startSync() {
  const syncOrShowOffline = () => syncChanges().catch(() => (getElement("offline").hidden = false));
  setTimeout(() => pollForever(syncOrShowOffline, POLL_INTERVAL_MS), POLL_INTERVAL_MS);
}

subscribe("caseReplaced", refreshCaseList);
