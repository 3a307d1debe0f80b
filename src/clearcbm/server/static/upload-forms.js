// Grouping of the files that a reader adds into one form for each case.

import { createElement, createOption, showChoiceDialog, showConfirmDialog } from "./dom.js";
import { model } from "./schema.js";

const MASK_SEPARATORS = ["_", "-", ".", " "];
const DICOM_NAME_PATTERN = /(\.dcm|\.dicom|\.ima|\.\d+|^[^.]*)$/i;

const getStem = (file) => file.name.replace(/\.[^.]*(\.gz)?$/, "");
const acceptsMasks = model.regions || model.optional_regions;
const isMaskOf = (mask, image) =>
  (model.regions || /mask/i.test(mask.name)) &&
  MASK_SEPARATORS.some((separator) => getStem(mask).startsWith(getStem(image) + separator));

/** Return {files, mask} for each image. A DICOM series has several files, and a mask's stem extends its image's. */
function findImages(files) {
  const dicomFiles = files.filter((file) => DICOM_NAME_PATTERN.test(file.name));
  const otherFiles = files.filter((file) => !dicomFiles.includes(file));
  if (model.volumes && dicomFiles.length > 1 && otherFiles.length <= Number(acceptsMasks)) {
    return [{ files: dicomFiles, mask: otherFiles[0] }];
  }
  if (!acceptsMasks) return files.map((file) => ({ files: [file] }));
  const images = files.filter((file) => !files.some((candidate) => isMaskOf(file, candidate)));
  return images.flatMap((image) => {
    const masks = files.filter((file) => isMaskOf(file, image));
    return masks.length ? masks.map((mask) => ({ files: [image], mask })) : [{ files: [image] }];
  });
}

/** Resolve to `images` with the view that the reader selects for each, or to null if the reader cancels. */
async function assignViews(images) {
  const selects = images.map((image, index) => {
    const select = createElement("select", {}, ...model.views.map((view) => createOption(view)));
    select.selectedIndex = index % model.views.length;
    return select;
  });
  const rows = images.map(({ files }, index) => createElement("label.view-row", {}, files[0].name, selects[index]));
  const choice = await showChoiceDialog("Which view is each image?", ["Add as one case"], "Cancel", rows);
  return choice && images.map((image, index) => ({ ...image, view: selects[index].value }));
}

/** Resolve to the cases in `files`, each as a list of images. */
export async function groupFiles(files) {
  const images = findImages(files);
  if (!images.length) return [];
  if (model.views.length) return [await assignViews(images)].filter(Boolean);
  if (!model.grouped || images.length === 1) return images.map((image) => [image]);
  const message = "They get one answer together. Add the images of each patient separately.";
  return (await showConfirmDialog(`Are these ${images.length} images one case?`, message, "Add")) ? [images] : [];
}

/** Build the form of the case that consists of `images`. */
export function buildForm(images) {
  const form = new FormData();
  const getViewIndex = (image) => model.views.indexOf(image.view);
  for (const { files, mask, view } of images.toSorted((first, second) => getViewIndex(first) - getViewIndex(second))) {
    if (model.regions && !mask) {
      const maskName = `${getStem(files[0])}_mask${model.volumes ? ".nii.gz" : ".png"}`;
      throw new Error(`It needs its region. Add it together with its mask, named such as ${maskName}.`);
    }
    for (const file of files) form.append(view ?? "file", file);
    if (mask) form.append("region", mask);
  }
  return form;
}
