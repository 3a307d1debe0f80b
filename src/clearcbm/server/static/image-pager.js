// Paging through the images of a case. Each is a picture or a volume, and goes to the viewer of its kind.

import { NO_TIMEOUT, buildUrl, fetchJson } from "./api-client.js";
import { createElement, getElement, setChildren, setTextOrHide } from "./dom.js";
import * as pictureViewer from "./image-viewer.js";
import { model } from "./schema.js";
import * as volumeViewer from "./volume-viewer.js";

const THUMBNAIL_SIZE_PX = 128;
const ZOOM_STEP = 1.5;
const VIEWERS = [pictureViewer, volumeViewer];
const SINGLE_PICTURE = [{ kind: "picture", source: 0, frame: 0 }];

const strip = getElement("image-strip");
const changeListeners = [];
let pager = null; // {caseId, images, index, isLoaded}

export const getImageIndex = () => pager?.index ?? 0;
export const getImageLabel = (index) => pager?.images[index]?.label;

/** Return the index of the image at the server's position [source, frame], or -1. */
export const findImageIndex = ([source, frame] = []) =>
  pager?.images.findIndex((image) => image.source === source && image.frame === frame) ?? -1;

/** Return the index of the displayed picture, or for a volume, of its first section. */
export const findPictureIndex = () => getImageIndex() + Number(pager.images[pager.index].kind === "volume");

/** Call `listener` when the displayed image is removed, and again when the next one appears. */
export const subscribeToImageChange = (listener) => changeListeners.push(listener);
export const isPictureDisplayed = () => Boolean(pager?.isLoaded) && pager.images[pager.index].kind === "picture";

/** Load one image, and resolve to a function that displays it. */
async function loadContent(caseId, images, index) {
  if (images[index].kind === "volume") {
    const volume = await volumeViewer.loadVolume(caseId, index);
    return () => volumeViewer.showVolume(volume);
  }
  const layers = await pictureViewer.loadLayers(caseId, index);
  const { plane } = images[index];
  const letters = plane ? volumeViewer.createOrientationLetters(plane) : [];
  return () => pictureViewer.showImage(caseId, index, ...layers, letters);
}

/** Load the first image of `caseId`, and resolve to a function that displays it with the list of the others. */
export async function loadCaseImages(caseId) {
  const images = model.paged ? await fetchJson(`cases/${caseId}/images`, {}, NO_TIMEOUT) : SINGLE_PICTURE;
  const showContent = await loadContent(caseId, images, 0);
  return () => {
    pager = { caseId, images, index: 0, isLoaded: true };
    strip.hidden = images.length < 2;
    setChildren(strip, ...(strip.hidden ? [] : images.map(createThumbnail)));
    updateSelection();
    showContent();
  };
}

/** Cache the first picture of `caseId`. Volumes are skipped, since they would evict the open one on the server. */
export function prefetchCase(caseId) {
  if (model.images && !model.volumes) pictureViewer.loadLayers(caseId, 0);
}

export function clearImages() {
  pager = null;
  setChildren(strip);
  setTextOrHide(getElement("image-name"), null);
  clearViewers();
}

export async function openImage(index) {
  if (!pager?.images[index] || (index === pager.index && pager.isLoaded)) return;
  const target = (pager = { ...pager, index, isLoaded: false });
  clearViewers();
  updateSelection();
  const showContent = await loadContent(target.caseId, target.images, index).catch(() => null);
  if (target !== pager) return;
  if (!showContent) return setTextOrHide(getElement("image-status"), "This image could not be loaded.");
  showContent();
  pager.isLoaded = true;
  for (const listener of changeListeners) listener();
}

/** Open the next image if `direction` is 1, or the previous one if it is -1. */
export const openAdjacentImage = (direction) => openImage(getImageIndex() + direction);

/** Label the thumbnails of `indices` with `text`, and remove the label of class `className` from the others. */
export function markThumbnails(className, text, indices) {
  [...strip.children].forEach((thumbnail, index) => {
    setTextOrHide(thumbnail.querySelector(`.${className}`), indices.includes(index) ? text : null);
  });
}

export const zoomIn = () => VIEWERS.forEach((viewer) => viewer.zoomBy(ZOOM_STEP));
export const zoomOut = () => VIEWERS.forEach((viewer) => viewer.zoomBy(1 / ZOOM_STEP));
export const resetZoom = () => VIEWERS.forEach((viewer) => viewer.resetZoom());

export function toggleOutline() {
  const isVisible = getElement("toggle-outline").ariaPressed !== "true";
  getElement("toggle-outline").ariaPressed = isVisible;
  for (const viewer of VIEWERS) viewer.setOutlineVisible(isVisible);
}

function clearViewers() {
  pictureViewer.clearImage();
  volumeViewer.clearVolume();
  setTextOrHide(getElement("image-status"), null);
  for (const listener of changeListeners) listener();
}

function createThumbnail(image, index) {
  const src = buildUrl(`cases/${pager.caseId}/image`, { index, longest: THUMBNAIL_SIZE_PX });
  return createElement(
    "button.thumbnail",
    { type: "button", tabIndex: -1, title: image.name, onclick: () => openImage(index) },
    image.kind === "picture" && createElement("img", { loading: "lazy", alt: "", draggable: false, src }),
    createElement("span.image-label", {}, image.label),
    createElement("span.driver", { hidden: true }),
    createElement("span.unfamiliar", { hidden: true }),
  );
}

function updateSelection() {
  const { images, index } = pager;
  [...strip.children].forEach((thumbnail, position) => (thumbnail.ariaCurrent = position === index));
  strip.children[index]?.scrollIntoView({ block: "nearest", inline: "nearest" });
  setTextOrHide(getElement("image-name"), model.paged && formatImageName(images, index));
}

function formatImageName(images, index) {
  const { name, plane } = images[index];
  const missingViews = model.views.filter((view) => !images.some((image) => image.view === view));
  const parts = [
    images.length > 1 && `${index + 1} of ${images.length}`,
    images[index].label,
    plane ? "as the model sees it" : name,
    missingViews.length > 0 && `missing: ${missingViews.join(", ")}`,
  ];
  return parts.filter(Boolean).join(" · ");
}

getElement("zoom-in").onclick = zoomIn;
getElement("zoom-out").onclick = zoomOut;
getElement("zoom-fit").onclick = resetZoom;
getElement("toggle-outline").onclick = toggleOutline;
getElement("toggle-outline").hidden = !model.images || !(model.regions || model.volumes);
