// The reader's name, session id and blind mode, persisted in browser storage. The default name is generated.

import { showChoiceDialog } from "./dom.js";
import { model } from "./schema.js";

const MAX_STORED_NAMES = 10;
const GENERATED_NAME_PATTERN = /^Reader [0-9a-f]{4}$/;

/** JSON values that survive a reload of this tab and are not shared with other tabs. */
export const tabStorage = {
  get: (key, defaultValue) => JSON.parse(sessionStorage.getItem(key)) ?? defaultValue,
  set: (key, value) => sessionStorage.setItem(key, JSON.stringify(value)),
};

export function generateRandomHex(byteCount) {
  const bytes = crypto.getRandomValues(new Uint8Array(byteCount));
  return Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("");
}

const generateName = () => `Reader ${generateRandomHex(2)}`;
const buildRevealedKey = (caseId, name = reader.name) => `revealed ${caseId} to ${name}`;

/** Return the reader names used in this browser, most recent last. */
function loadNames() {
  return JSON.parse(localStorage.getItem("readers")) ?? [localStorage.getItem("reader")].filter(Boolean);
}

function storeName(name, replacedName) {
  const otherNames = loadNames().filter((storedName) => storedName !== name && storedName !== replacedName);
  localStorage.setItem("readers", JSON.stringify([...otherNames, name].slice(-MAX_STORED_NAMES)));
}

/** Return the reader name for a new tab. Prompt for it if this browser has stored several. */
async function selectName() {
  const names = loadNames();
  if (names.length > 1) return (await showChoiceDialog("Who is reading?", names, "Someone else")) ?? generateName();
  if (!names.length) storeName(generateName());
  return loadNames()[0];
}

// A tab copies the browser's defaults once, so that a reload ignores later changes by other tabs.
tabStorage.set("reader", tabStorage.get("reader", null) ?? (await selectName()));
tabStorage.set("defaultBlind", tabStorage.get("defaultBlind", localStorage.getItem("blind") === "true"));

export const reader = {
  name: tabStorage.get("reader"),
  sessionId: generateRandomHex(8),
  isBlind: !model.annotating && tabStorage.get("blind", model.blind || tabStorage.get("defaultBlind")),
};

export const storeReaderName = () => storeName(reader.name);
export const hasGeneratedName = () => GENERATED_NAME_PATTERN.test(reader.name);

/** Start a session as `name`. Unless `isSamePerson`, clear the undo stack, which holds the previous reader's events. */
export function setReaderName(name, isSamePerson) {
  if (isSamePerson) copyRevealedKeys(name);
  else tabStorage.set("undoable", []);
  storeName(name, isSamePerson && reader.name);
  tabStorage.set("reader", name);
  Object.assign(reader, { name, sessionId: generateRandomHex(8) });
}

function copyRevealedKeys(newName) {
  for (const key of Object.keys(localStorage)) {
    const caseId = key.split(" ")[1];
    if (key === buildRevealedKey(caseId)) localStorage.setItem(buildRevealedKey(caseId, newName), "");
  }
}

export function setBlindMode(isBlind) {
  reader.isBlind = isBlind;
  localStorage.setItem("blind", isBlind);
  tabStorage.set("blind", isBlind);
}

/** Record that the prediction for `caseId` was displayed, so that no tab of this browser can read it blind. */
export function markRevealed(caseId) {
  localStorage.setItem(buildRevealedKey(caseId), "");
}

/** Return the query parameters that identify the reader. Pass `caseId` for a request about one case. */
export const getSessionParameters = (caseId) => ({
  reader: reader.name,
  session: reader.sessionId,
  blind: reader.isBlind && localStorage.getItem(buildRevealedKey(caseId)) === null,
});
