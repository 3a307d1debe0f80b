// The virtualized list of cases, and its filters. Only visible rows are in the DOM, and the list is one tab stop.
// The filter and the search text are stored in the URL, so they survive a reload.

import { createElement, createOption, getElement, setChildren } from "./dom.js";
import { formatCaseTitle, model, normalizeSearchText } from "./schema.js";

const ROW_HEIGHT_PX = 52; // must match .case-row in case-list.css
const OVERSCAN_ROW_COUNT = 4;
const AMBIGUOUS_LABEL = model.labels.length ? "uncertain" : "several";
const STATE_LABELS = { abstained: "no answer", ambiguous: AMBIGUOUS_LABEL, unreadable: "unreadable" };

const createStatePredicate = (state) => (entry) => entry.state === state;

// Each filter is [label, predicate].
const REVIEW_FILTERS = {
  all: ["All cases", () => true],
  open: ["Not yet decided", (entry) => !entry.decision],
  decided: ["Decided", (entry) => entry.decision],
  ...(model.positive.length > 0 && {
    refer: ["Referred", (entry) => entry.refer],
    "refer-open": ["Referred, not yet decided", (entry) => entry.refer && !entry.decision],
    "not-referred": ["Not referred", (entry) => entry.refer === false],
  }),
  abstained: ["No answer", createStatePredicate("abstained")],
  ambiguous: [model.labels.length ? "A label may be yes or no" : "Several classes", createStatePredicate("ambiguous")],
  clear: [model.labels.length ? "Each label has one value" : "One class", createStatePredicate("clear")],
  edited: ["With readings", (entry) => entry.edited],
  "model-table": ["Model differs from table", (entry) => entry.table_differs],
  "reader-model": ["Decision differs from model", (entry) => entry.decision_differs],
  "reader-table": ["Reader differs from table", (entry) => entry.unconfirmed],
  conflict: ["Readers disagree", (entry) => entry.conflict],
  unreadable: ["Unreadable", createStatePredicate("unreadable")],
};
const ANNOTATION_FILTERS = {
  started: ["Annotated here", (entry) => entry.edited || entry.finished || entry.conflict],
  all: REVIEW_FILTERS.all,
  "reader-table": REVIEW_FILTERS["reader-table"],
  conflict: REVIEW_FILTERS.conflict,
};
const FILTERS = model.annotating ? ANNOTATION_FILTERS : REVIEW_FILTERS;

const listElement = getElement("case-list");
const rowContainer = getElement("case-rows");
const filterSelect = getElement("filter");
const searchInput = getElement("search");
let entries = [];
let indexById = new Map();
let filteredEntries = [];
let selectedId = null;

export const hasEntry = (caseId) => indexById.has(caseId);
export const getEntry = (caseId) => entries[indexById.get(caseId)];
export const getFirstEntry = () => filteredEntries[0] ?? entries[0];

/** Return the filtered entry after (`direction` 1) or before (-1) the selected one, which may be filtered out. */
export function getAdjacentEntry(direction) {
  const selectedIndex = indexById.get(selectedId) ?? -1;
  if (direction > 0) return filteredEntries.find((entry) => indexById.get(entry.id) > selectedIndex);
  return filteredEntries.findLast((entry) => indexById.get(entry.id) < selectedIndex);
}

export function setEntries(newEntries) {
  entries = newEntries;
  indexById = new Map(entries.map((entry, index) => [entry.id, index]));
  applyFilter();
}

export function updateEntries(changedEntries) {
  for (const entry of changedEntries) if (hasEntry(entry.id)) entries[indexById.get(entry.id)] = entry;
  if (changedEntries.length) applyFilter();
}

/** Highlight the row of `caseId`, and scroll it into view. */
export function selectEntry(caseId) {
  selectedId = caseId;
  const rowTop = filteredEntries.indexOf(getEntry(caseId)) * ROW_HEIGHT_PX;
  const minScrollTop = rowTop + ROW_HEIGHT_PX - listElement.clientHeight;
  if (rowTop >= 0) listElement.scrollTop = Math.min(rowTop, Math.max(listElement.scrollTop, minScrollTop));
  renderRows();
}

/** Call `handler(caseId)` when a row is clicked. */
export function setClickHandler(handler) {
  // The row is found by coordinate, because a render between mousedown and mouseup replaces its element.
  listElement.onclick = (event) => {
    const offset = event.clientY - rowContainer.getBoundingClientRect().top;
    const entry = filteredEntries[Math.floor(offset / ROW_HEIGHT_PX)];
    if (entry) handler(entry.id);
  };
}

export function resetFilter() {
  filterSelect.value = "all";
  handleFilterChange();
}

function handleFilterChange() {
  const url = new URL(location);
  url.searchParams.set("show", filterSelect.value);
  url.searchParams.set("search", searchInput.value);
  history.replaceState(null, "", url);
  listElement.scrollTop = 0;
  applyFilter();
}

function getSearchText(entry) {
  return normalizeSearchText([entry.image, formatCaseTitle(entry), entry.decision, entry.label].join(" "));
}

function applyFilter() {
  const [, predicate] = FILTERS[filterSelect.value];
  const query = normalizeSearchText(searchInput.value);
  filteredEntries = entries.filter((entry) => predicate(entry) && (!query || getSearchText(entry).includes(query)));
  if (!model.annotating) {
    const decidedCount = entries.reduce((count, entry) => count + Boolean(entry.decision), 0);
    const text = `${decidedCount.toLocaleString()} of ${entries.length.toLocaleString()} decided`;
    getElement("progress").textContent = text;
  }
  getElement("filtered-count").textContent = `${filteredEntries.length.toLocaleString()} listed`;
  rowContainer.style.height = `${filteredEntries.length * ROW_HEIGHT_PX}px`;
  renderRows();
}

function renderRows() {
  const startIndex = Math.max(0, Math.floor(listElement.scrollTop / ROW_HEIGHT_PX) - OVERSCAN_ROW_COUNT);
  const rowCount = Math.ceil(listElement.clientHeight / ROW_HEIGHT_PX) + 2 * OVERSCAN_ROW_COUNT;
  const visibleEntries = filteredEntries.slice(startIndex, startIndex + rowCount);
  setChildren(rowContainer, ...visibleEntries.map((entry, offset) => createRow(entry, startIndex + offset)));
  listElement.setAttribute("aria-activedescendant", `case-${selectedId}`);
}

function formatPercent(probability) {
  if (probability >= 0.995) return ">99%";
  return probability < 0.005 ? "<1%" : `${Math.round(100 * probability)}%`;
}

const createBadge = (className, text) => createElement(`span.badge.${className}`, {}, text);

function createRow(entry, index) {
  const isUndecided = !entry.decision && !entry.conflict;
  const details = createElement(
    "span.muted",
    {},
    entry.refer && createBadge("refer", entry.risk === null ? "refer" : `refer ${formatPercent(entry.risk)}`),
    entry.conflict && createBadge("conflict", "conflict"),
    entry.decision && createBadge("decided", `✓ ${entry.decision}`),
    entry.finished && createBadge("decided", "✓ finished"),
    isUndecided && entry.state in STATE_LABELS && createBadge(entry.state, STATE_LABELS[entry.state]),
    isUndecided && entry.edited && !entry.finished && createBadge("", model.annotating ? "started" : "readings"),
    isUndecided && entry.state === "clear" && entry.label,
  );
  const properties = {
    id: `case-${entry.id}`,
    role: "option",
    title: entry.image,
    ariaSelected: entry.id === selectedId,
  };
  const row = createElement("div.case-row", properties, createElement("b", {}, formatCaseTitle(entry)), details);
  row.style.top = `${index * ROW_HEIGHT_PX}px`;
  return row;
}

const urlParameters = new URLSearchParams(location.search);
filterSelect.append(...Object.entries(FILTERS).map(([value, [label]]) => createOption(value, label)));
if (Object.hasOwn(FILTERS, urlParameters.get("show"))) filterSelect.value = urlParameters.get("show");
searchInput.value = urlParameters.get("search") ?? "";
filterSelect.onchange = searchInput.oninput = handleFilterChange;
listElement.onscroll = renderRows;
new ResizeObserver(renderRows).observe(listElement);
