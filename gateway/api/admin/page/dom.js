// Builds elements. A string only ever becomes a text node, so no text can become markup.

export const byId = (id) => document.getElementById(id);

/** h("p.note.bad", {title: "..."}, "text", child). Attributes are optional; a function is an event's listener. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.join(" ");
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value != null && value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, ...children);
}

/** Replaces the children. Lists are flattened, and null, undefined and false are left out. */
export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return element;
}

/** Leaves an equal text alone, so that a screen reader does not say it again and a selection survives. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** Likewise for a child, which may be null. */
export function fillIfChanged(element, child) {
  if (element.textContent !== (child?.textContent ?? "")) fill(element, child);
}

export const button = (label, click, attributes) => h("button", { type: "button", click, ...attributes }, label);

/** Shift+Enter still adds a line, and Enter still ends a composition. */
export function onEnter(field, act) {
  field.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    act();
  });
}

export const forScreenReaders = (text) => h("span.unseen", text);

/** The policy forbids a style attribute, but not the style object. */
export function setShare(element, share) {
  element.style.width = `${100 * Math.max(0, Math.min(1, share))}%`;
  return element;
}
