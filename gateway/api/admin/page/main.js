// Starts the page, and shows the view that the address names.

import { byId } from "./dom.js";
import { watchFleet } from "./fleet.js";
import { startKeyForm, stopAsking } from "./key.js";
import { loadModels } from "./models.js";
import { setProblem } from "./problems.js";
import { forgetChat, startTry } from "./try.js";

function showView() {
  const current = location.hash === "#fleet" ? "fleet" : "try";
  for (const view of ["try", "fleet"]) {
    byId(`${view}-view`).hidden = view !== current;
    byId(`${view}-link`).ariaCurrent = view === current ? "page" : null;
  }
  document.title = `${byId(`${current}-link`).textContent} · Verbatim Gateway`;
  stopAsking("fleet");
  refresh();
}

function refresh() {
  watchFleetIfSeen();
  if (!byId("try-view").hidden) loadModels();
}

function watchFleetIfSeen() {
  watchFleet(!byId("fleet-view").hidden && !document.hidden);
}

startKeyForm({
  onChange() {
    setProblem("request", null);
    refresh();
  },
  onForget: forgetChat,
});
startTry();
addEventListener("hashchange", showView);
document.addEventListener("visibilitychange", watchFleetIfSeen);
showView();
