// The model's classes, concepts and covariates, and the formatting of their names and values.

import { fetchJson } from "./api-client.js";

export const model = await fetchJson("model");
export const CASE_NOUN = model.paged ? "case" : "image";
export const LABEL_FIELD = ""; // the name of the field that holds a case's class label
export const DECISION_FIELDS = model.labels.length ? model.labels.map((label) => label.field) : [LABEL_FIELD];

const labelsByField = new Map(model.labels.map((label) => [label.field, label]));
const conceptsByName = new Map(model.concepts.map((concept) => [concept.name, concept]));
const covariatesByColumn = new Map(model.given.map((covariate) => [covariate.column, covariate]));

export const getConcept = (name) => conceptsByName.get(name);
export const getField = (view, name) => view.fields.find((field) => field.name === name);
export const hasConflict = (field) => field.claims.length > 0 && field.value === null;

export function formatFieldName(name) {
  if (name === LABEL_FIELD) return "diagnosis";
  if (labelsByField.has(name)) return labelsByField.get(name).name;
  return (getConcept(name) ?? covariatesByColumn.get(name))?.title ?? name;
}

export function formatValue(name, value) {
  const concept = getConcept(name);
  if (!concept || concept.range) return value;
  return concept.value_titles[concept.values.indexOf(value)] ?? value;
}

export const formatValues = (name, values) => values.map((value) => formatValue(name, value)).join(" and ");

/** Format {field name: value} as "streaks: irregular; veil: present". A finish event has no values. */
export function formatFields(values) {
  const items = Object.entries(values).map(([name, value]) => `${formatFieldName(name)}: ${formatValue(name, value)}`);
  return items.join("; ") || "finished";
}

export function formatCaseTitle(entry) {
  if (entry.case) return `Case ${entry.case}`;
  const filename = entry.image.split(/[\\/]/).pop();
  return entry.region ? `${filename}, region ${entry.region}` : filename;
}

/** Normalize `text` so that a query matches both a name's display form and its spelling in the table. */
export const normalizeSearchText = (text) =>
  text
    .normalize("NFKC")
    .toLowerCase()
    .replace(/[\s_:]+/g, " ")
    .trim();
