// Loading, caching and display of one picture's layers, with zoom and pan by wheel, drag, pinch and keyboard.

import { buildUrl } from "./api-client.js";
import { clampValue, getElement, setChildren, setTextOrHide } from "./dom.js";
import { model } from "./schema.js";

const PREVIEW_SIZE_PX = 2048; // the maximum width and height until the reader zooms in
const FULL_SIZE_PX = 65_500;
const MAX_CACHED_PICTURES = 12;
const MAX_ZOOM = 64;

const layerCache = new Map(); // an LRU cache. A case id is a content hash, so an entry is never stale
const hasOutlines = model.images && model.regions && !model.volumes;
const viewport = getElement("viewport");
const pointerPositions = new Map();
let displayedImage = null; // {caseId, index, image, isFullResolution}
let zoom = 1; // 1 fits the viewport
let center = { x: 0.5, y: 0.5 }; // the image point at the viewport's center, as fractions of width and height

export async function loadImage(path, parameters) {
  const image = Object.assign(new Image(), { alt: "", draggable: false });
  await new Promise((resolve, reject) => {
    image.onload = resolve;
    image.onerror = () => reject(new Error("Its picture could not be loaded."));
    image.src = buildUrl(path, parameters);
  });
  await image.decode().catch(() => {}); // a browser may refuse to decode a very large image in advance
  return image;
}

/** Resolve to [image, outline] for image `index` of `caseId`, from the cache if possible. */
export function loadLayers(caseId, index) {
  const key = `${caseId} ${index}`;
  const layersPromise =
    layerCache.get(key) ??
    Promise.all([
      loadImage(`cases/${caseId}/image`, { index, longest: PREVIEW_SIZE_PX }),
      hasOutlines && loadImage(`cases/${caseId}/outline`, { index }),
    ]);
  layerCache.delete(key);
  layerCache.set(key, layersPromise);
  if (layerCache.size > MAX_CACHED_PICTURES) layerCache.delete(layerCache.keys().next().value);
  layersPromise.catch(() => layerCache.delete(key));
  return layersPromise;
}

export function showImage(caseId, index, image, outline, orientationLetters) {
  const isFullResolution = Math.max(image.naturalWidth, image.naturalHeight) < PREVIEW_SIZE_PX;
  displayedImage = { caseId, index, image, isFullResolution };
  image.alt = "The case's image";
  setChildren(getElement("image-layer"), image);
  setChildren(getElement("outline-layer"), outline, ...orientationLetters);
  resetZoom();
}

export function clearImage() {
  displayedImage = null;
  for (const layer of getElement("layers").children) setChildren(layer);
}

export function setOutlineVisible(isVisible) {
  getElement("outline-layer").hidden = !isVisible;
}

export function resetZoom() {
  zoom = 1;
  updateLayout();
}

/** Multiply the zoom by `factor` about the fixed point (`x`, `y`), in pixels from the viewport's center. */
export function zoomBy(factor, x = 0, y = 0) {
  if (!displayedImage) return;
  const oldSize = computeDisplaySize();
  zoom = clampValue(zoom * factor, 1, MAX_ZOOM);
  const newSize = computeDisplaySize();
  center.x += x / oldSize.width - x / newSize.width;
  center.y += y / oldSize.height - y / newSize.height;
  updateLayout();
  if (zoom > 1) loadFullResolution();
}

export function panBy(deltaX, deltaY) {
  if (!displayedImage) return;
  const { width, height } = computeDisplaySize();
  center.x -= deltaX / width;
  center.y -= deltaY / height;
  updateLayout();
}

function computeDisplaySize() {
  const { naturalWidth, naturalHeight } = displayedImage.image;
  const scale = zoom * Math.min(viewport.clientWidth / naturalWidth, viewport.clientHeight / naturalHeight);
  return { width: naturalWidth * scale, height: naturalHeight * scale };
}

/** Clamp one coordinate of `center`: an image shorter than the viewport is centered, and a longer one leaves no gap. */
function clampCenter(fraction, imageLength, viewportLength) {
  const margin = Math.min(viewportLength / imageLength / 2, 0.5);
  return clampValue(fraction, margin, 1 - margin);
}

function updateLayout() {
  if (!displayedImage || !viewport.clientWidth) return;
  const { width, height } = computeDisplaySize();
  center = {
    x: clampCenter(center.x, width, viewport.clientWidth),
    y: clampCenter(center.y, height, viewport.clientHeight),
  };
  Object.assign(getElement("layers").style, {
    width: `${width}px`,
    height: `${height}px`,
    left: `${viewport.clientWidth / 2 - center.x * width}px`,
    top: `${viewport.clientHeight / 2 - center.y * height}px`,
  });
}

async function loadFullResolution() {
  const target = displayedImage;
  if (target.isFullResolution) return;
  target.isFullResolution = true;
  const statusElement = getElement("image-status");
  setTextOrHide(statusElement, "Loading the full resolution…");
  const parameters = { index: target.index, longest: FULL_SIZE_PX };
  const image = await loadImage(`cases/${target.caseId}/image`, parameters).catch(() => null);
  if (target !== displayedImage) return;
  target.isFullResolution = Boolean(image);
  setTextOrHide(statusElement, image ? null : "This is a reduced copy: the full resolution could not be loaded.");
  if (image) setChildren(getElement("image-layer"), Object.assign(image, { alt: target.image.alt }));
}

/** Return the position of `event` in pixels from the viewport's center. */
function getPointerPosition(event) {
  const bounds = viewport.getBoundingClientRect();
  return { x: event.clientX - bounds.left - bounds.width / 2, y: event.clientY - bounds.top - bounds.height / 2 };
}

const computePinchDistance = (first, second) => Math.max(Math.hypot(first.x - second.x, first.y - second.y), 1);

viewport.onpointerdown = (event) => {
  viewport.setPointerCapture(event.pointerId);
  pointerPositions.set(event.pointerId, getPointerPosition(event));
};
viewport.onpointerup = viewport.onpointercancel = (event) => pointerPositions.delete(event.pointerId);
viewport.onpointermove = (event) => {
  const start = pointerPositions.get(event.pointerId);
  if (!start) return;
  const end = getPointerPosition(event);
  const pivot = [...pointerPositions.values()].find((position) => position !== start);
  pointerPositions.set(event.pointerId, end);
  if (pivot) zoomBy(computePinchDistance(end, pivot) / computePinchDistance(start, pivot), pivot.x, pivot.y);
  else panBy(end.x - start.x, end.y - start.y);
};
viewport.ondblclick = (event) => {
  const { x, y } = getPointerPosition(event);
  if (zoom > 1) resetZoom();
  else zoomBy(3, x, y);
};
viewport.onwheel = (event) => {
  event.preventDefault();
  const { x, y } = getPointerPosition(event);
  const deltaPixels = event.deltaY * (event.deltaMode ? 30 : 1);
  zoomBy(2 ** (-deltaPixels / 300), x, y);
};
new ResizeObserver(updateLayout).observe(viewport);

getElement("region-caption").hidden = !hasOutlines;
