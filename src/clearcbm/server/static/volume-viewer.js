// A volume in three orthogonal planes, with a shared cursor, an intensity window and the region's outline.
// The server sends one slice of voxel values at a time. Axes are numbered as in its array: 0 increases towards the
// head, 1 towards the back and 2 towards the patient's left.

import { NO_TIMEOUT, fetchJson, sendRequest } from "./api-client.js";
import { clampValue, createElement, createOption, getElement, setChildren, setTextOrHide } from "./dom.js";

const MAX_ZOOM = 32;
const WHEEL_STEP_PX = 40;
const WINDOW_DRAG_PX = 200; // the drag distance that doubles the width, or moves the level by one width
const CURSOR_GAP_PX = 24;
const COLORS = { cursor: "#ffd60099", region: "#00e5ff", crop: "#ffffff" };
const SIDES = ["top", "bottom", "left", "right"];

// The radiological convention: the patient's right is on the screen's left. `letters` are in the order of SIDES.
const PLANES = [
  { name: "Axial", axis: 0, rowAxis: 1, columnAxis: 2, rowDirection: 1, letters: "APRL" },
  { name: "Coronal", axis: 1, rowAxis: 0, columnAxis: 2, rowDirection: -1, letters: "SIRL" },
  { name: "Sagittal", axis: 2, rowAxis: 0, columnAxis: 1, rowDirection: -1, letters: "SIAP" },
];

const presetSelect = getElement("window-preset");
const levelInput = getElement("window-level");
const widthInput = getElement("window-width");
const panes = PLANES.map(createPane);
let activePane = panes[0];
let volume = null; // the server's description, with `caseId`, `index`, `cursor`, `viewCenter`, `zoom` and `range`
let isOutlineVisible = true;

/** Create the labels of the four sides of the plane called `planeName`. */
export function createOrientationLetters(planeName) {
  const { letters } = PLANES.find((plane) => plane.name.toLowerCase() === planeName.toLowerCase());
  return SIDES.map((side, index) => createElement(`b.orientation.${side}`, {}, letters[index]));
}

async function fetchSlice({ caseId, index, shape }, plane, position) {
  const response = await sendRequest(`cases/${caseId}/slice`, { index, axis: plane.axis, position });
  const buffer = await response.arrayBuffer();
  const values = new Float32Array(buffer, 0, shape[plane.rowAxis] * shape[plane.columnAxis]);
  return { position, values, mask: new Uint8Array(buffer, values.byteLength) };
}

/** Load image `index` of `caseId` with its three initial slices, for `showVolume`. */
export async function loadVolume(caseId, index) {
  const description = { ...(await fetchJson(`cases/${caseId}/volume`, { index }, NO_TIMEOUT)), caseId, index };
  const cursor = description.center.map((value, axis) => clampValue(Math.round(value), 0, description.shape[axis] - 1));
  const slices = await Promise.all(PLANES.map((plane) => fetchSlice(description, plane, cursor[plane.axis])));
  return { ...description, cursor, slices };
}

export function showVolume(loadedVolume) {
  volume = { ...loadedVolume, cursor: [...loadedVolume.cursor], pendingAxes: new Set() };
  getElement("volume").hidden = false;
  getElement("volume-note").textContent = formatLegend();
  const presetNames = Object.keys(volume.windows);
  const selectedPreset = presetSelect.value; // a reader who chose a preset keeps it for the next case
  setChildren(presetSelect, ...presetNames.map((name) => createOption(name)), createOption("", "custom"));
  presetSelect.lastChild.hidden = true;
  for (const pane of panes) {
    const { axis } = pane.plane;
    pane.slice = volume.slices[axis];
    pane.slider.max = volume.shape[axis] - 1;
  }
  Object.assign(volume, { zoom: 1, viewCenter: volume.cursor });
  applyPreset(presetNames.includes(selectedPreset) ? selectedPreset : presetNames[0]);
}

export function clearVolume() {
  volume = null;
  getElement("volume").hidden = true;
}

export function setOutlineVisible(isVisible) {
  isOutlineVisible = isVisible;
  drawPanes();
}

/** Multiply the zoom by `factor`, and center the view on the cursor. */
export function zoomBy(factor) {
  if (!volume) return;
  volume.zoom = clampValue(volume.zoom * factor, 1, MAX_ZOOM);
  volume.viewCenter = [...volume.cursor];
  drawPanes();
}

export const resetZoom = () => zoomBy(0);

/** Move the active plane by `step` slices. */
export function scrollSlices(step) {
  const { axis } = activePane.plane;
  if (volume) moveCursor({ [axis]: volume.cursor[axis] + step });
}

export const activateNextPlane = () => activatePane(panes[(panes.indexOf(activePane) + 1) % panes.length]);

export function applyNextPreset() {
  if (!volume) return;
  const names = Object.keys(volume.windows);
  applyPreset(names[(names.indexOf(presetSelect.value) + 1) % names.length]);
}

function formatLegend() {
  const cropText = volume.crop_mm ? `A model sees three planes of the white ${volume.crop_mm.toFixed(0)} mm cube.` : "";
  return `${volume.slices[0].mask.length ? "The blue outline came with the volume." : ""} ${cropText}`;
}

function applyPreset(name) {
  const [low, high] = volume.windows[name];
  setWindow((low + high) / 2, high - low, name);
}

/** Set the window. Values that are not finite, or a `width` that is not positive, restore the current one. */
function setWindow(level, width, presetName = "") {
  if (Number.isFinite(level + width) && width > 0) {
    volume.range = { level, width };
    presetSelect.value = presetName;
  }
  levelInput.value = Number(volume.range.level.toPrecision(4));
  widthInput.value = Number(volume.range.width.toPrecision(4));
  drawPanes();
}

function activatePane(pane) {
  activePane = pane;
  for (const { element } of panes) element.classList.toggle("active", element === pane.element);
}

/** Move the cursor to `positions`, given as {axis: voxel index}. */
function moveCursor(positions) {
  for (const [axis, position] of Object.entries(positions)) {
    volume.cursor[axis] = clampValue(Math.round(position), 0, volume.shape[axis] - 1);
  }
  drawPanes();
  panes.forEach(loadCursorSlice);
}

/** Load slices until `pane` shows the cursor's. One request at a time, so that fast scrolling skips slices. */
async function loadCursorSlice(pane) {
  const target = volume;
  const { axis } = pane.plane;
  if (target.pendingAxes.has(axis)) return;
  target.pendingAxes.add(axis);
  while (pane.slice.position !== target.cursor[axis]) {
    const slice = await fetchSlice(target, pane.plane, target.cursor[axis]).catch(() => null);
    if (target !== volume) return;
    setTextOrHide(getElement("image-status"), slice ? null : "That slice could not be loaded.");
    if (slice) pane.slice = slice;
    else target.cursor[axis] = pane.slice.position;
    drawPanes();
  }
  target.pendingAxes.delete(axis);
}

/** Return the matrix from (column, row) voxel indices to CSS pixels. All panes have the same scale in mm. */
function computeTransform({ plane, canvas }) {
  const { shape, spacing, zoom, viewCenter } = volume;
  const getLength = (axis) => shape[axis] * spacing[axis];
  const computeFitScale = ({ columnAxis, rowAxis }) =>
    Math.min(canvas.clientWidth / getLength(columnAxis), canvas.clientHeight / getLength(rowAxis));
  const scale = zoom * Math.min(...PLANES.map(computeFitScale));
  const computeCenter = (axis, canvasLength) => {
    const margin = Math.min(canvasLength / scale / spacing[axis], shape[axis]) / 2;
    return clampValue(viewCenter[axis], margin - 0.5, shape[axis] - margin - 0.5);
  };
  return new DOMMatrix()
    .translate(canvas.clientWidth / 2, canvas.clientHeight / 2)
    .scale(scale * spacing[plane.columnAxis], scale * spacing[plane.rowAxis] * plane.rowDirection)
    .translate(
      -computeCenter(plane.columnAxis, canvas.clientWidth),
      -computeCenter(plane.rowAxis, canvas.clientHeight),
    );
}

function applyWindow(values, columnCount) {
  const { level, width } = volume.range;
  const image = new ImageData(columnCount, values.length / columnCount);
  const pixels = image.data.fill(255);
  for (let index = 0; index < values.length; index += 1) {
    pixels[4 * index] = pixels[4 * index + 1] = pixels[4 * index + 2] = 255 * ((values[index] - level) / width + 0.5);
  }
  const canvas = new OffscreenCanvas(image.width, image.height);
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

/** Return the edges between the voxels inside `mask` and those outside it. */
function traceOutline(mask, columnCount) {
  const path = new Path2D();
  mask.forEach((isInside, index) => {
    if (!isInside) return;
    const column = index % columnCount;
    const [left, top] = [column - 0.5, (index - column) / columnCount - 0.5];
    if (!mask[index - columnCount]) path.rect(left, top, 1, 0);
    if (!mask[index + columnCount]) path.rect(left, top + 1, 1, 0);
    if (column === 0 || !mask[index - 1]) path.rect(left, top, 0, 1);
    if (column === columnCount - 1 || !mask[index + 1]) path.rect(left + 1, top, 0, 1);
  });
  return path;
}

/** Return the intersection of the model's cube with the slice of `pane`. */
function traceCrop({ plane, slice }) {
  const path = new Path2D();
  const sides = volume.spacing.map((spacing) => (volume.crop_mm ?? 0) / spacing);
  const starts = volume.center.map((center, axis) => center - sides[axis] / 2);
  if (Math.abs(slice.position - volume.center[plane.axis]) < sides[plane.axis] / 2) {
    path.rect(starts[plane.columnAxis], starts[plane.rowAxis], sides[plane.columnAxis], sides[plane.rowAxis]);
  }
  return path;
}

/** Return cross-hairs at the CSS pixel (`x`, `y`), with a gap that leaves the voxels at the cursor visible. */
function traceCursor({ x, y }, { clientWidth, clientHeight }) {
  return new Path2D(
    `M0 ${y}H${x - CURSOR_GAP_PX}M${x + CURSOR_GAP_PX} ${y}H${clientWidth}` +
      `M${x} 0V${y - CURSOR_GAP_PX}M${x} ${y + CURSOR_GAP_PX}V${clientHeight}`,
  );
}

function drawPane(pane) {
  const { canvas, plane, slice } = pane;
  const columnCount = volume.shape[plane.columnAxis];
  const transform = computeTransform(pane);
  canvas.width = canvas.clientWidth * devicePixelRatio;
  canvas.height = canvas.clientHeight * devicePixelRatio;
  const context = canvas.getContext("2d");
  const screenTransform = new DOMMatrix().scale(devicePixelRatio);
  context.setTransform(screenTransform.multiply(transform));
  context.drawImage(applyWindow(slice.values, columnCount), -0.5, -0.5);
  context.setTransform(screenTransform);
  const strokePath = (path, color, matrix) => {
    const screenPath = new Path2D();
    screenPath.addPath(path, matrix);
    context.strokeStyle = color;
    context.stroke(screenPath);
  };
  if (isOutlineVisible) {
    const cursor = transform.transformPoint({ x: volume.cursor[plane.columnAxis], y: volume.cursor[plane.rowAxis] });
    strokePath(traceCursor(cursor, canvas), COLORS.cursor);
    strokePath(traceCrop(pane), COLORS.crop, transform);
    strokePath(traceOutline(slice.mask, columnCount), COLORS.region, transform);
  }
  pane.slider.value = volume.cursor[plane.axis];
  pane.label.textContent = `${plane.name} ${slice.position + 1}/${volume.shape[plane.axis]}`;
}

function drawPanes() {
  if (!volume || !panes[0].canvas.clientWidth) return;
  panes.forEach(drawPane);
  const value = panes[0].slice.values[volume.cursor[1] * volume.shape[2] + volume.cursor[2]];
  getElement("cursor-value").textContent = `At the cursor: ${Number(value.toPrecision(4))} ${volume.unit}`;
}

/** A drag moves the cursor. With the right button or Shift, it changes the window's width and level instead. */
function handlePointer(pane, event) {
  if (!volume || !pane.canvas.hasPointerCapture(event.pointerId)) return;
  if (event.shiftKey || event.buttons & 2) {
    const { level, width } = volume.range;
    setWindow(level + (width * event.movementY) / WINDOW_DRAG_PX, width * 2 ** (event.movementX / WINDOW_DRAG_PX));
  } else {
    const { x, y } = computeTransform(pane).inverse().transformPoint({ x: event.offsetX, y: event.offsetY });
    moveCursor({ [pane.plane.columnAxis]: x, [pane.plane.rowAxis]: y });
  }
}

function handleWheel(pane, event) {
  event.preventDefault();
  activatePane(pane);
  if (event.ctrlKey) return zoomBy(2 ** (-event.deltaY / 300));
  pane.wheelDistance += event.deltaMode ? WHEEL_STEP_PX * event.deltaY : event.deltaY; // a touchpad sends small steps
  if (Math.abs(pane.wheelDistance) < WHEEL_STEP_PX) return;
  scrollSlices(-Math.sign(pane.wheelDistance));
  pane.wheelDistance = 0;
}

function createPane(plane) {
  const canvas = createElement("canvas", { role: "img", ariaLabel: `${plane.name} plane` });
  const label = createElement("span.slice-label");
  const slider = createElement("input", { type: "range", tabIndex: -1, ariaLabel: `${plane.name} slice` });
  const element = createElement("div.pane", {}, canvas, ...createOrientationLetters(plane.name), label, slider);
  const pane = { plane, element, canvas, label, slider, slice: null, wheelDistance: 0 };
  element.onpointerdown = () => activatePane(pane);
  element.onwheel = (event) => handleWheel(pane, event);
  slider.oninput = () => moveCursor({ [plane.axis]: slider.valueAsNumber });
  slider.onchange = () => slider.blur(); // returns the keys to the shortcuts
  canvas.oncontextmenu = (event) => event.preventDefault();
  canvas.onpointermove = (event) => handlePointer(pane, event);
  canvas.onpointerdown = (event) => {
    canvas.setPointerCapture(event.pointerId);
    handlePointer(pane, event);
  };
  return pane;
}

getElement("volume").prepend(...panes.map((pane) => pane.element));
activatePane(activePane);
presetSelect.onchange = () => {
  applyPreset(presetSelect.value);
  presetSelect.blur();
};
levelInput.onchange = widthInput.onchange = () =>
  volume && setWindow(parseFloat(levelInput.value), parseFloat(widthInput.value));
new ResizeObserver(drawPanes).observe(getElement("volume"));
