// A verification report: what each check found, the worst first.

import { differenceTable } from "./difference.js";
import { h } from "./dom.js";
import { visible } from "./visible.js";
import { count, withCode } from "./words.js";

const WORST_FIRST = ["failed", "warning", "accepted", "not checked", "passed"];
const TONES = {
  passed: "good",
  ready: "good",
  warning: "warn",
  accepted: "warn",
  draining: "warn",
  spent: "warn",
  expired: "bad",
  failed: "bad",
  down: "bad",
  quarantined: "bad",
};

export const badge = (status) => h(`span.badge.${TONES[status] ?? "quiet"}`, status);

export function tally(findings) {
  const words = WORST_FIRST.map((status) => {
    const amount = findings.filter((finding) => finding.status === status).length;
    return amount && (status === "warning" ? count(amount, status) : `${amount} ${status}`);
  });
  return words.filter(Boolean).join(", ") || "none yet";
}

/** `sides` names the two sequences of a difference. `key` tells this list from all others. */
export function findingList(findings, sides, key) {
  if (!findings.length) return h("p.empty", "No check has run yet.");
  const sorted = findings.toSorted((a, b) => WORST_FIRST.indexOf(a.status) - WORST_FIRST.indexOf(b.status));
  return h("ul.findings", sorted.map((finding) => findingItem(finding, sides, `${key} ${finding.check}`)));
}

function findingItem({ check, status, summary, cause, fix, input, difference }, sides, key) {
  const term = (name, value, draw) => (value ? [h("dt", name), h("dd", draw(value))] : []);
  const terms = [...term("Cause", cause, withCode), ...term("Fix", fix, withCode), ...term("Input", input, probe)];
  const details = [terms.length > 0 && h("dl", terms), difference && differenceTable(difference, sides, key)];
  const evidence = details.some(Boolean) && h("div.evidence", details);
  return h("li", badge(status), h("code", check), h("p", withCode(summary)), evidence);
}

function probe(text) {
  const lines = text.split(/(?<=\n)/).map((line) => h("div", visible(line)));
  return h("div.probe", { tabindex: 0, role: "group", "aria-label": "Input" }, lines);
}
