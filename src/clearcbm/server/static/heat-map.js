// The heat map overlay of one concept score, or of the residual. Showing it saves nothing.
// It opens on the image that raises the score most, and follows the reader to the case's other images.

import { createElement, createReliabilityBadge, getElement, setChildren } from "./dom.js";
import {
  findImageIndex,
  findPictureIndex,
  getImageIndex,
  getImageLabel,
  isPictureDisplayed,
  markThumbnails,
  openImage,
  subscribeToImageChange,
} from "./image-pager.js";
import { loadImage } from "./image-viewer.js";
import { model } from "./schema.js";
import { currentCase, isCaseLoaded, subscribe } from "./store.js";

const captionElement = getElement("heat-map-caption");
const RESIDUAL_NAME = "(residual)";
let activeHeatMap = null; // {key, query, title, caption, reliabilityFlag, driverIndex}
let drawGeneration = 0; // incremented by each request, so that a late response is discarded

/** Create the button for one value of `concept`. A binary or graded concept has one score, and so one heat map. */
export function createHeatMapButton(concept, valueIndex) {
  const scoreName = concept.scores[concept.scores.length > 1 ? valueIndex : 0];
  const scoreTitle = `${concept.title}: ${concept.value_titles[valueIndex]}`;
  const caption = `Lit: what raises the score of “${scoreTitle}”. It may not be the structure itself. `;
  const heatMap = { query: { concept: scoreName }, title: scoreTitle, caption, reliabilityFlag: concept.doubt };
  return Object.assign(createToggleButton(heatMap, "map"), { tabIndex: -1 });
}

/** Create the button for the residual's evidence for the class `label`. */
export function createResidualHeatMapButton(label) {
  const caption = `Lit: where the residual favours ${label}. It is not a concept, and may be an artefact. `;
  const query = { concept: RESIDUAL_NAME, label };
  return createToggleButton({ query, title: `the residual for ${label}`, caption }, "Heat map");
}

function createToggleButton(heatMap, text) {
  const key = Object.values(heatMap.query).join(" ");
  const label = `Heat map of ${heatMap.title}`;
  const properties = {
    type: "button",
    title: label,
    ariaLabel: label,
    ariaPressed: key === activeHeatMap?.key,
    value: key,
    onclick: () => toggleHeatMap(key, heatMap),
  };
  return createElement("button.heat-map-button", properties, text);
}

/** Toggle the heat map of the focused value. If there is none, hide the active map or show the first concept's. */
export function toggleFocusedHeatMap() {
  const findButton = (container) => container?.querySelector(".heat-map-button");
  const { activeElement } = document;
  const button = findButton(activeElement.closest(".value-group")) ?? findButton(activeElement.closest(".concept"));
  if (activeHeatMap && !button) hideHeatMap();
  else (button ?? findButton(getElement("concept-section")))?.click();
}

export function hideHeatMap() {
  activeHeatMap = null;
  markThumbnails("driver", null, []);
  updateButtons();
  drawHeatMap();
}

function toggleHeatMap(key, heatMap) {
  const wasActive = activeHeatMap?.key === key;
  hideHeatMap();
  if (wasActive || !model.images || !isCaseLoaded() || !currentCase.view.case) return;
  const { drivers } = currentCase.whatIf?.view ?? currentCase.view;
  const driverIndex = findImageIndex(drivers?.[heatMap.query.concept]);
  activeHeatMap = { ...heatMap, key, driverIndex };
  markThumbnails("driver", "strongest", [driverIndex]);
  updateButtons();
  openImage(driverIndex < 0 ? findPictureIndex() : driverIndex);
  drawHeatMap();
}

/** Replace the overlay with that of the active heat map and the displayed picture, if there are both. */
async function drawHeatMap() {
  const generation = (drawGeneration += 1);
  setChildren(getElement("heat-map-layer"));
  setChildren(captionElement);
  if (!activeHeatMap || !isPictureDisplayed()) return;
  const { query, title, caption, reliabilityFlag, driverIndex } = activeHeatMap;
  const index = getImageIndex();
  setChildren(captionElement, `Drawing the heat map of “${title}”…`);
  const image = await loadImage(`cases/${currentCase.id}/heat`, { ...query, index }).catch(() => null);
  if (generation !== drawGeneration) return;
  if (!image) return setChildren(captionElement, "The heat map could not be loaded.");
  setChildren(getElement("heat-map-layer"), image);
  const driverText = driverIndex < 0 ? "No image stands out" : `Raised most by ${getImageLabel(driverIndex)}`;
  const driverNote = currentCase.view.drivers && `${driverText}. Each map has its own scale. `;
  setChildren(captionElement, caption, driverNote, createReliabilityBadge(reliabilityFlag));
}

function updateButtons() {
  for (const button of document.querySelectorAll(".heat-map-button")) {
    button.ariaPressed = button.value === activeHeatMap?.key;
  }
}

subscribe("open", hideHeatMap);
subscribeToImageChange(drawHeatMap);
