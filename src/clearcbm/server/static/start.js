// The entry point. It loads the application, and reports a script or an initial request that fails.

import { createButton, createElement, getElement, setChildren } from "./dom.js";

try {
  await import("./main.js");
} catch (error) {
  const message = createElement("p", {}, `The page could not start. ${error.message}`);
  const retryButton = createButton("Try again", () => location.reload());
  setChildren(getElement("placeholder"), message, retryButton);
}
