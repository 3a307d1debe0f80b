// DOM helpers, notifications and modal dialogs. Text is inserted only as text nodes, so a name cannot become markup.

export const getElement = (id) => document.getElementById(id);

export const clampValue = (value, min, max) => Math.min(Math.max(value, min), max);

/** Create an element from a selector of the form "tag.class.class", its properties and its children. */
export function createElement(selector, properties = {}, ...children) {
  const [tag, ...classNames] = selector.split(".");
  const element = Object.assign(document.createElement(tag), properties);
  element.classList.add(...classNames.filter(Boolean));
  setChildren(element, ...children);
  return element;
}

/** Replace the children of `element`, skipping falsy ones. */
export function setChildren(element, ...children) {
  element.replaceChildren(...children.filter(Boolean));
}

/** Set the text of `element`, and hide the element if `text` is empty. */
export function setTextOrHide(element, text) {
  element.textContent = text ?? "";
  element.hidden = !text;
}

/** Wrap `handler` to ignore the second click of a double click, which may land on a newly rendered element. */
export const ignoreDoubleClick = (handler) => (event) => {
  if (event.detail <= 1) handler(event);
};

export const createButton = (label, onClick, className = "") =>
  createElement(`button.${className}`, { type: "button", onclick: ignoreDoubleClick(onClick) }, label);

export const createOption = (value, label = value) => createElement("option", { value }, label);

export const createPlaceholderOption = (label) => createElement("option", { value: "", disabled: true }, label);

/** Create a bar whose width is `fraction` of its track. */
export function createBar(fraction, className = "") {
  const bar = createElement(`i.${className}`);
  bar.style.width = `${100 * fraction}%`;
  return bar;
}

/** Create the badge of a concept with an unreliable score. Return a falsy value if there is no `flag`. */
export const createReliabilityBadge = (flag) =>
  flag && createElement("span.reliability-flag", { title: flag.reason }, flag.mark);

export function setStatus(text) {
  getElement("status").textContent = text;
}

/** Show an error until one of its buttons is clicked, and return its element. `actions` maps labels to callbacks. */
export function showError(text, actions = { Dismiss: () => {} }) {
  const buttons = Object.entries(actions).map(([label, callback]) =>
    createButton(label, () => {
      message.remove();
      callback();
    }),
  );
  const message = createElement("div.error-message", {}, createElement("p", {}, text), ...buttons);
  getElement("error-list").append(message);
  return message;
}

/** Resolve to the clicked item of `choices`, or null. The cancel button has the focus, so a stray Enter cancels. */
export function showChoiceDialog(title, choices, cancelLabel, paragraphs = []) {
  const buttons = [
    createButton(cancelLabel, () => dialog.close()),
    ...choices.map((choice) => createButton(choice, () => dialog.close(choice), "primary")),
  ];
  const dialog = createElement(
    "dialog",
    { ariaLabel: title },
    createElement("h2", {}, title),
    ...paragraphs,
    createElement("div.buttons", {}, ...buttons),
  );
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      dialog.remove();
      resolve(dialog.returnValue || null);
    };
  });
}

/** Resolve to true if the reader clicks the button labeled `confirmLabel`. */
export async function showConfirmDialog(title, message, confirmLabel, warnings = []) {
  const paragraphs = [
    createElement("p", {}, message),
    ...warnings.map((warning) => createElement("p.warning", {}, warning)),
  ];
  return (await showChoiceDialog(title, [confirmLabel], "Cancel", paragraphs)) !== null;
}
