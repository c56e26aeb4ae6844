// The API key, and the form that asks for it. The key lasts as long as the tab.

import { byId, setText } from "./dom.js";
import { recall, remember } from "./storage.js";

const ITEM = "gateway-key";
const [UNKNOWN, NEEDED] = ["The gateway does not know this key.", "This gateway needs an API key."];
const [form, input, toggle] = ["key-form", "key", "key-toggle"].map(byId);

let key = recall(ITEM);
let shownFor = null;

export const currentKey = () => key;

/** A refusal brings the form up, and a later success takes it away again. */
export function noteAnswer({ ok, status }, error) {
  if (status === 401) askForKey("refusal", error?.code === "expired_api_key" ? error.message : undefined);
  else if (ok) stopAsking("refusal");
}

/** `cause` is what `stopAsking` takes. */
export function askForKey(cause, reason = key ? UNKNOWN : NEEDED) {
  const wasHidden = form.hidden;
  shownFor = cause;
  toggle.hidden = false;
  showForm(true);
  byId("key-forget").hidden = !key;
  setText(byId("key-reason"), reason);
  if (wasHidden) input.focus();
}

export function stopAsking(cause) {
  if (shownFor === cause) showForm(false);
}

function showForm(isShown) {
  form.hidden = !isShown;
  toggle.setAttribute("aria-expanded", isShown);
}

export function startKeyForm({ onChange, onForget }) {
  function use(newKey) {
    key = newKey;
    remember(ITEM, key);
    input.value = "";
    showForm(false);
    toggle.focus();
    onChange();
  }

  toggle.hidden = !key;
  toggle.addEventListener("click", () => {
    if (form.hidden) askForKey("reader", key ? "A key is in use. It is kept until this tab closes." : undefined);
    else showForm(false);
  });
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    use(input.value.trim());
  });
  form.addEventListener("keydown", (event) => {
    if (event.key !== "Escape") return;
    event.preventDefault(); // it has had its use, and stops no reply
    showForm(false);
    toggle.focus();
  });
  byId("key-forget").addEventListener("click", () => {
    onForget();
    use(null);
  });
}
