// Keyboard shortcuts. One table defines both the handlers and the help dialog.

import {
  advanceActiveRow,
  finishCase,
  focusActiveNumberInput,
  reopenLastFinishedCase,
  selectValueByDigit,
} from "./annotation.js";
import { focusAdjacentRow, focusAdjacentValue } from "./concept-panel.js";
import { focusClassControl, recordDecision, replaceFirstTableMismatch, selectClassByDigit } from "./decision-panel.js";
import { createElement, getElement } from "./dom.js";
import { hideHeatMap, toggleFocusedHeatMap } from "./heat-map.js";
import { openAdjacentImage, resetZoom, toggleOutline, zoomIn, zoomOut } from "./image-pager.js";
import { panBy } from "./image-viewer.js";
import { focusLabelControl, selectLabelByDigit } from "./label-panel.js";
import { undoLatestEvent } from "./save-queue.js";
import { CASE_NOUN, model } from "./schema.js";
import { currentCase, endWhatIf, openAdjacentCase } from "./store.js";
import { activateNextPlane, applyNextPreset, scrollSlices } from "./volume-viewer.js";

const PAN_STEP_PX = 80;
const NUMERIC_KEY_PATTERN = /^[\d.,-]$/;
const VALUE_ENTRY_KEY_PATTERN = /^(\d|enter| )$/;
const REPEATABLE_KEY_PATTERN = /^([jknpsd+=[\]-]|page.*|(shift\+)?arrow.*)$/;
const NUMBER_INPUT_SHORTCUT_PATTERN = /^([a-z+=[\]]|page.*|arrowup|arrowdown|shift\+arrow.*)$/;

const bindDigits = (handler) => Object.fromEntries([..."0123456789"].map((digit) => [digit, () => handler(digit)]));
const handleEscape = () => (currentCase.whatIf ? endWhatIf() : hideHeatMap());
const clickFirstErrorButton = () => getElement("error-list").querySelector("button")?.click();
const showHelp = () => getElement("help").showModal();

// Each shortcut is [key label, description, {key: handler}].
const CLASS_SHORTCUTS = [
  ["1 to 0", "Choose a class", bindDigits(selectClassByDigit)],
  ["C", "Go to the classes", { c: focusClassControl }],
  ["A", "Record the chosen class, and move on", { a: recordDecision }],
];
const LABEL_SHORTCUTS = [
  ["1 to 9; 0", "Set a label to yes, no or unknown; set every unknown one to no", bindDigits(selectLabelByDigit)],
  ["C", "Go to the labels", { c: focusLabelControl }],
  ["A", "Record the labels, and move on", { a: recordDecision }],
];
const REVIEW_SHORTCUTS = [
  ...(model.labels.length ? LABEL_SHORTCUTS : CLASS_SHORTCUTS),
  ["H", "The heat map of the value that you are on", { h: toggleFocusedHeatMap }],
  ["W", "Try the readings of “Why not”", { w: () => getElement("apply-counterfactual")?.click() }],
  ["Esc", "End a what-if, or hide the heat map", { escape: handleEscape }],
];
const ANNOTATION_SHORTCUTS = [
  ["1 to 9", "Give the marked concept a value, and go to the next unanswered one", bindDigits(selectValueByDigit)],
  ["A", `Finish this ${CASE_NOUN}, and go on`, { a: finishCase }],
  ["B", `Back to the ${CASE_NOUN} before`, { b: reopenLastFinishedCase }],
];
const PAGING_SHORTCUTS = [
  [
    "] [ or PgDn PgUp",
    "Next and previous image of the case",
    {
      "]": () => openAdjacentImage(1),
      "[": () => openAdjacentImage(-1),
      pagedown: () => openAdjacentImage(1),
      pageup: () => openAdjacentImage(-1),
    },
  ],
];
const VOLUME_SHORTCUTS = [
  ["D S", "Next and previous slice of the marked plane", { d: () => scrollSlices(1), s: () => scrollSlices(-1) }],
  ["V", "Mark the next plane", { v: activateNextPlane }],
  ["L", "The next window preset", { l: applyNextPreset }],
];
const SHORTCUTS = [
  [
    "J K or ↓ ↑",
    "Next and previous case in the list",
    {
      j: () => openAdjacentCase(1),
      k: () => openAdjacentCase(-1),
      arrowdown: () => openAdjacentCase(1),
      arrowup: () => openAdjacentCase(-1),
    },
  ],
  ...(model.paged ? PAGING_SHORTCUTS : []),
  ...(model.volumes ? VOLUME_SHORTCUTS : []),
  ...(model.annotating ? ANNOTATION_SHORTCUTS : REVIEW_SHORTCUTS),
  ["N P", "Next and previous concept", { n: () => focusAdjacentRow(1), p: () => focusAdjacentRow(-1) }],
  [
    "→ ←",
    "Along its values. Enter takes one",
    { arrowright: () => focusAdjacentValue(1), arrowleft: () => focusAdjacentValue(-1) },
  ],
  ["U", "Undo the last thing that this tab saved", { u: undoLatestEvent }],
  ["T", "Retry a failed save, or dismiss a message", { t: clickFirstErrorButton }],
  ["R", "Replace the table's value with yours", { r: replaceFirstTableMismatch }],
  ["+ − F", "Zoom in, zoom out, and fit", { "+": zoomIn, "=": zoomIn, "-": zoomOut, f: resetZoom }],
  [
    "Shift and arrows",
    "Pan",
    {
      "shift+arrowleft": () => panBy(PAN_STEP_PX, 0),
      "shift+arrowright": () => panBy(-PAN_STEP_PX, 0),
      "shift+arrowup": () => panBy(0, PAN_STEP_PX),
      "shift+arrowdown": () => panBy(0, -PAN_STEP_PX),
    },
  ],
  ...(model.regions || model.volumes ? [["O", "Show or hide the region's outline", { o: toggleOutline }]] : []),
  ["/", "Find a concept", { "/": () => getElement("concept-search").focus() }],
  ["?", "This help", { "?": showHelp }],
];
const HANDLERS = new Map(SHORTCUTS.flatMap(([, , handlers]) => Object.entries(handlers)));

/** Return true if `key` is input for `control`, and so is not a shortcut. */
function isInputKey(control, key) {
  if (control.matches("#classes select")) return true; // it has type-ahead search
  if (control.matches("select")) return key.includes("arrow") || key === "enter";
  if (control.matches(".number-input")) return !NUMBER_INPUT_SHORTCUT_PATTERN.test(key);
  return control.matches("input:not([type=checkbox])");
}

function releaseFocus(control, key) {
  const row = control.closest(".concept");
  if (key === "enter" && model.annotating && row) advanceActiveRow(row, { movesFocus: true });
  else control.blur();
}

document.onkeydown = (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || !event.key || document.querySelector("dialog[open]")) return;
  const key = (event.shiftKey && event.key.startsWith("Arrow") ? `shift+${event.key}` : event.key).toLowerCase();
  if (event.repeat && VALUE_ENTRY_KEY_PATTERN.test(key) && event.target.matches("button, .number-input")) {
    return event.preventDefault();
  }
  const isNumericKeyPress = NUMERIC_KEY_PATTERN.test(key) && !event.repeat;
  if (model.annotating && isNumericKeyPress && !isInputKey(event.target, key)) focusActiveNumberInput(key);
  const control = document.activeElement;
  if (isInputKey(control, key)) {
    if (key === "enter" || key === "escape") releaseFocus(control, key);
    return;
  }
  if (!HANDLERS.has(key)) return;
  event.preventDefault();
  if (control.matches(".number-input") && ["a", "u"].includes(key)) control.blur(); // commits the number first
  if (!event.repeat || REPEATABLE_KEY_PATTERN.test(key)) HANDLERS.get(key)();
};

for (const [keyLabel, description] of SHORTCUTS) {
  getElement("shortcut-list").append(createElement("dt", {}, keyLabel), createElement("dd", {}, description));
}
getElement("show-help").onclick = showHelp;
getElement("close-help").onclick = () => getElement("help").close();
