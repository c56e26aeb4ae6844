// A verification report: what each check found, the worst first.

import { differenceTable } from "./difference.js";
import { h } from "./dom.js";
import { visible } from "./visible.js";
import { count } from "./words.js";

const WORST_FIRST = ["failed", "warning", "accepted", "not checked", "passed"];
const TONES = {
  passed: "good",
  ready: "good",
  warning: "warn",
  accepted: "warn",
  failed: "bad",
  down: "bad",
  quarantined: "bad",
};

export const badge = (status) => h(`span.badge.${TONES[status] ?? "quiet"}`, status);

export function tally(findings) {
  const counts = WORST_FIRST.map((status) => [findings.filter((each) => each.status === status).length, status]);
  const words = counts.filter(([n]) => n).map(([n, status]) => (status === "warning" ? count(n, status) : `${n} ${status}`));
  return words.join(", ") || "none yet";
}

/** `sides` names the two sequences of a difference. */
export function findingList(findings, sides) {
  if (!findings.length) return h("p.empty", "No check has run yet.");
  const sorted = findings.toSorted((a, b) => WORST_FIRST.indexOf(a.status) - WORST_FIRST.indexOf(b.status));
  return h("ul.findings", sorted.map((finding) => findingItem(finding, sides)));
}

function findingItem({ check, status, summary, cause, fix, input, difference }, sides) {
  const probe = input && h("div.probe", { tabindex: 0, role: "group", "aria-label": "Input" }, visible(input));
  const terms = Object.entries({ Cause: cause, Fix: fix, Input: probe }).filter(([, value]) => value);
  const details = [
    terms.length > 0 && h("dl", terms.map(([term, value]) => [h("dt", term), h("dd", value)])),
    difference && differenceTable(difference, sides),
  ].filter(Boolean);
  return h("li", badge(status), h("code", check), h("p", summary), details.length > 0 && h("div.evidence", details));
}
