// The model's output: the referral, the prediction set, the contributions and the counterfactual.
// The server computes every number.

import { fetchJson } from "./api-client.js";
import {
  createBar,
  createButton,
  createElement,
  createOption,
  createReliabilityBadge,
  getElement,
  setChildren,
  setTextOrHide,
} from "./dom.js";
import { createResidualHeatMapButton } from "./heat-map.js";
import { findImageIndex, getImageLabel, markThumbnails } from "./image-pager.js";
import { DECISION_FIELDS, formatFields, model } from "./schema.js";
import { reader } from "./session.js";
import { endWhatIf, extendWhatIf, selectContrast, subscribe } from "./store.js";

const BLIND_NOTICE = "The model, the table's findings and other readers are hidden until you record a diagnosis.";
const MAX_LISTED_IMAGES = 5;
const LOADING_TEXT = "Working it out…";

const contrastSelect = getElement("contrast-class");
const counterfactualElement = getElement("counterfactual");
let counterfactualKey = null; // the inputs of the displayed or requested counterfactual

function createProbabilityChip({ label, chance: probability, in_set: isInSet }) {
  const title = model.ordered && !Number.isNaN(Number(label)) ? `grade ${label}: ` : `${label} `;
  return createElement(`span.chip.${isInSet ? "in-set" : ""}`, {}, title, createElement("b", {}, probability));
}

function formatSummary(view) {
  if (view.blind) return "Blind read";
  return view.case.abstain || view.labels || model.ordered ? view.verdict : `Model: ${view.verdict}`;
}

/** Return false only for a referral with no abstention, shift or void guarantee. */
const shouldExpandGuarantee = ({ case: record, shift }) =>
  !record?.refer || record.abstain || record.guaranteed === false || shift;

function renderResidualNote({ residual_note: note, case: record }) {
  const element = getElement("residual-note");
  element.hidden = !note;
  if (note) setChildren(element, `${note} `, model.heat_maps && createResidualHeatMapButton(record.nearest));
}

function renderUnfamiliarImages({ unfamiliar: positions = [], swapped_views: swapWarning }) {
  const indices = positions.map(findImageIndex).filter((index) => index >= 0);
  markThumbnails("unfamiliar", "unfamiliar", indices);
  const labels = indices.slice(0, MAX_LISTED_IMAGES).map(getImageLabel).join("; ");
  const text = `Unlike the training images: ${labels}${indices.length > MAX_LISTED_IMAGES ? "; and more" : ""}.`;
  setTextOrHide(getElement("unfamiliar-warning"), swapWarning ?? (labels && text));
}

function renderPrediction({ view: savedView, whatIf }) {
  const view = whatIf?.view ?? savedView;
  const wasReadBlind = savedView.history.some((event) => event.blind && event.reader === reader.name);
  getElement("what-if").hidden = !whatIf;
  getElement("what-if-interventions").textContent = whatIf ? formatFields(whatIf.interventions) : "";
  getElement("panel").classList.toggle("what-if-active", Boolean(whatIf));
  setTextOrHide(getElement("referral"), view.referral);
  getElement("referral").className = view.case?.refer ? "refer" : "";
  getElement("prediction-summary").textContent = formatSummary(view);
  getElement("prediction-summary").className = view.case?.abstain ? "abstained" : "";
  setTextOrHide(getElement("shift-warning"), view.shift);
  setChildren(getElement("class-probabilities"), ...(view.chances ?? []).map(createProbabilityChip));
  renderUnfamiliarImages(view);
  renderResidualNote(view);
  setTextOrHide(getElement("referral-basis"), view.referral_basis);
  setTextOrHide(getElement("guarantee"), view.blind ? BLIND_NOTICE : view.guarantee);
  if (shouldExpandGuarantee(view)) getElement("guarantee-details").open = true;
  setTextOrHide(getElement("unused-interventions"), view.idle_readings);
  getElement("unblinded-warning").hidden = !reader.isBlind || view.blind || wasReadBlind;
}

function createContributionRow(contribution, maxLength) {
  const { kind, subject, amount, asks: requirement, signed: formattedAmount, met: metAmount } = contribution;
  const requirementElement = requirement && createElement("small.muted", {}, requirement);
  const bars = [createBar(Math.abs(amount) / maxLength, kind), createBar(metAmount / maxLength, "met")];
  return createElement(
    "div.contribution",
    {},
    createElement("span", {}, subject, createReliabilityBadge(contribution.doubt), requirementElement),
    createElement("span.bar-track", {}, ...bars),
    createElement("span.contribution-value", {}, formattedAmount),
  );
}

function createContributionTable({ title, lines }, maxLength) {
  const rows = lines.map((contribution) => createContributionRow(contribution, maxLength));
  return createElement("div.contribution-table", {}, createElement("h3", {}, title), ...rows);
}

const createLegendItem = ([kind, label]) => createElement("span", {}, createElement(`i.${kind}`), label);

function renderContributions(tables) {
  const barLengths = tables.flatMap(({ lines }) => lines.map((line) => Math.abs(line.amount) + line.met));
  const maxLength = Math.max(...barLengths, 1e-9);
  const legend = Object.assign({}, ...tables.map((table) => table.legend));
  setChildren(getElement("contributions"), ...tables.map((table) => createContributionTable(table, maxLength)));
  setChildren(getElement("legend"), ...Object.entries(legend).map(createLegendItem));
}

function createCounterfactualNodes({ target, reachable, proven, edits: interventions }) {
  const subject = model.labels.length ? `“${target}”` : null; // otherwise the heading names the class
  if (!reachable) {
    const verb = proven ? "makes" : "was found to make";
    return [`No edit of the concepts ${verb} ${subject ?? "it"} the nearest class. That does not rule it out.`];
  }
  const chips = Object.entries(interventions).map(([name, value]) => {
    const intervention = { [name]: value };
    return createButton(formatFields(intervention), () => extendWhatIf(intervention), "chip");
  });
  const applyButton = createButton(chips.length > 1 ? "Try them all" : "Try it", () => extendWhatIf(interventions));
  applyButton.id = "apply-counterfactual";
  const text = `${subject ?? "It"} would be the nearest class with these readings. Trying them saves nothing.`;
  return [createElement("p", {}, text), ...chips, applyButton];
}

async function renderCounterfactual(view) {
  const fieldValues = view.fields.slice(DECISION_FIELDS.length).map((field) => field.value);
  const key = JSON.stringify([view.entry.id, view.against, fieldValues]);
  if (key === counterfactualKey) return;
  counterfactualKey = key;
  setChildren(counterfactualElement, LOADING_TEXT);
  const result = await fetchJson(`cases/${view.entry.id}/counterfactual`, { label: view.against }).catch(() => null);
  if (key !== counterfactualKey) return;
  if (result) return setChildren(counterfactualElement, ...createCounterfactualNodes(result));
  setChildren(counterfactualElement, "That could not be worked out.");
  counterfactualKey = null;
}

function renderExplanation({ view, whatIf }) {
  const hasPrediction = view.case && !view.case.abstain; // after an abstention, the predicted class would mislead
  getElement("explanation").hidden = !hasPrediction;
  if (!hasPrediction) return;
  renderContributions((whatIf?.view ?? view).ledgers);
  setTextOrHide(getElement("label-notes"), (whatIf?.view ?? view).label_notes);
  const isChecklist = "points" in view.case; // its points already explain the referral
  getElement("contrast-heading").hidden = isChecklist;
  if (isChecklist) return;
  for (const option of contrastSelect.options) option.disabled = option.value === view.case.nearest;
  contrastSelect.value = view.explained_label ?? view.against;
  renderCounterfactual(view);
}

contrastSelect.append(...model.classes.map((label) => createOption(label)));
contrastSelect.onchange = () => {
  counterfactualKey = null;
  setChildren(counterfactualElement, LOADING_TEXT);
  selectContrast(contrastSelect.value);
};
if (model.labels.length) contrastSelect.labels[0].textContent = "Explain";
getElement("end-what-if").onclick = endWhatIf;
subscribe("open", () => {
  getElement("guarantee-details").open = false;
  counterfactualKey = null;
  setChildren(counterfactualElement);
});
if (!model.annotating) subscribe("render", renderPrediction);
subscribe("render", renderExplanation);
