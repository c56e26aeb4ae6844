// The list of models that can chat. It follows the gateway, and the reader's choice outlasts a restart and a wrong key.

import { listModels, readiness } from "./api.js";
import { byId, fill, h } from "./dom.js";
import { setProblem } from "./problems.js";
import { recall, remember } from "./storage.js";

const ITEM = "gateway-model";
const RETRY_MS = 1000;
const select = byId("model");
let chosen = recall(ITEM);
let cards = new Map();
let [latest, retry] = [null, null];
let onChange;

export const chosenCard = () => cards.get(select.value);

export const allCards = () => [...cards.values()];

/** `changed` is called whenever the chosen model or its card may have changed. */
export function startModels(changed) {
  onChange = changed;
  select.addEventListener("change", () => {
    remember(ITEM, (chosen = select.value));
    setProblem("models", null);
    onChange();
  });
  addEventListener("focus", loadModels); // a configuration is edited in another window
  watchForRestart();
}

/** By /readyz, since each request for the list is logged, and counted for the key. */
async function watchForRestart(before) {
  const now = document.hidden || byId("try-view").hidden ? before : await readiness();
  if (now !== (before ?? now)) {
    if (now === 200) setProblem("request", null); // the outage was its cause
    loadModels();
  }
  setTimeout(watchForRestart, RETRY_MS, now);
}

export async function loadModels() {
  const mine = (latest = Symbol());
  clearTimeout(retry);
  chosen ??= select.value || null;
  try {
    const all = await listModels();
    if (latest === mine) offer(all);
  } catch (error) {
    if (latest !== mine) return;
    if (error.status === 401) fill(select);
    else retry = setTimeout(loadModels, RETRY_MS);
    setProblem("models", { status: error.status, message: `${error.message} This page keeps trying.` });
  }
}

function offer(all) {
  cards = new Map(all.filter((card) => card.task === "generate").map((card) => [card.id, card]));
  const names = [...cards.keys()];
  if (JSON.stringify(names) !== JSON.stringify(Array.from(select.options, (option) => option.value))) {
    fill(select, names.map((id) => h("option", { value: id, selected: id === chosen }, id)));
    setProblem("request", null);
  }
  let message = null;
  if (!all.length) message = "This key may use no model.";
  else if (!cards.size) message = "The models that you may use only embed or rerank, so there is none to chat with.";
  else if (chosen && !cards.has(chosen)) message = `${chosen} is not on offer now, so ${select.value} is chosen.`;
  setProblem("models", message && { message });
  onChange();
}

/** To send is to accept the model that took the place of one that has gone. */
export function confirmModel() {
  remember(ITEM, (chosen = select.value));
  setProblem("models", null);
}
