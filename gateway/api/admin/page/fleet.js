// The Fleet view: asks for /admin/status while it is in sight, and keeps the page in step with it.

import { aliasSection } from "./aliases.js";
import { fleetStatus } from "./api.js";
import { byId, fill, fillIfChanged, h, setText } from "./dom.js";
import { askForKey } from "./key.js";
import { hostedSection, modelSection, showHostedLoad, showLoad } from "./replicas.js";
import { keySection } from "./use.js";
import { count, problem } from "./words.js";

const INTERVAL_MS = 2000;
const LOAD = ["in_flight", "queued", "outside_load", "keys"];
const [report, models, hosted, aliases, keys] = ["fleet-report", "models", "hosted", "aliases", "keys"].map(byId);
const [summary, problems] = ["fleet-summary", "fleet-problem"].map(byId);
let watch = null;
let shownShape = null;

export async function watchFleet(isInSight) {
  const mine = (watch = Symbol());
  while (isInSight && watch === mine) {
    try {
      const status = await fleetStatus();
      if (watch === mine) show(status);
    } catch (error) {
      if (watch !== mine) return;
      if (error.status === 401 || error.status === 403) return showRefusal(error.status);
      report.classList.add("old");
      const message = `${error.message}${shownShape ? " What follows is its last report." : ""}`;
      fillIfChanged(problems, problem({ message }));
    }
    await new Promise((resolve) => setTimeout(resolve, INTERVAL_MS));
  }
}

function showOnly(callout) {
  shownShape = null;
  for (const element of [models, hosted, aliases, keys, summary]) fill(element);
  fillIfChanged(problems, callout);
}

function showRefusal(status) {
  const reason = status === 403 ? "This key is not an admin's. " : "";
  const advice = "Enter one above, or ask whoever runs this gateway for one.";
  showOnly(h("p.callout", h("span", reason, "Fleet needs a key with ", h("code", "admin: true"), ". ", advice)));
  if (status === 403) askForKey("fleet", "Enter an admin's key to see the fleet.");
}

const warning = (words) => h("p.callout.warn", words);

function show(status) {
  if (status.starting) return showOnly(warning("The gateway is starting. It is loading its models' files."));
  report.classList.remove("old");
  const replicas = status.models.flatMap((model) => model.replicas);
  const ready = replicas.filter((replica) => replica.state === "ready").length;
  fillIfChanged(problems, status.draining ? warning("The gateway is draining: it takes no new requests.") : null);
  const all = status.models.length + status.hosted.length;
  setText(summary, `${count(all, "model")}, ${ready} of ${count(replicas.length, "replica")} ready`);

  // The load changes all the time. Rebuilding for it would take away a reader's selection and place.
  const shape = JSON.stringify(status, (name, value) => (LOAD.includes(name) ? 0 : value));
  if (shape !== shownShape) rebuild(status);
  shownShape = shape;
  status.models.forEach((model, at) => showLoad(models.children[at], model));
  status.hosted.forEach((model, at) => showHostedLoad(hosted.children[at], model));
  fillIfChanged(keys, status.keys.length ? keySection(status) : null);
}

/** What has a key stays open, closed or focused as the reader left it. A report that has just begun to fail opens. */
function rebuild(status) {
  const keyed = () => [...report.querySelectorAll("[data-key]")];
  const before = new Map(keyed().map((element) => [element.dataset.key, element]));
  const focused = document.activeElement.closest("[data-key]");
  fill(models, status.models.map(modelSection));
  fill(hosted, status.hosted.map(hostedSection));
  fill(aliases, status.aliases.length > 0 && aliasSection(status.aliases));
  for (const element of keyed()) {
    const old = before.get(element.dataset.key);
    if (old?.matches("details")) element.open = old.open || (element.open && !("failing" in old.dataset));
    if (old === focused) (element.querySelector("summary") ?? element).focus({ preventScroll: true });
  }
}
