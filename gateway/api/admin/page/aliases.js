// The aliases in the Fleet view: where each name leads.

import { h } from "./dom.js";
import { defaultsOf, terms } from "./traits.js";

const percent = new Intl.NumberFormat("en", { style: "percent", maximumSignificantDigits: 3 }).format;

export const aliasSection = (aliases) =>
  h("section.served.named", h("header", h("h2", "Aliases")), terms(aliases.map((each) => [each.name, about(each)])));

function about({ to, fallbacks, defaults }) {
  const sides = Object.entries(to).sort(([, a], [, b]) => b - a);
  const total = sides.reduce((sum, [, weight]) => sum + weight, 0);
  const targets = sides.map(([name, weight]) => (sides.length > 1 ? `${name} (${percent(weight / total)})` : name));
  const settings = defaultsOf(defaults);
  return [
    `Leads to ${targets.join(", ")}.`,
    fallbacks.length > 0 && ` Falls back to ${fallbacks.join(", then ")}.`,
    settings && [" Defaults: ", settings],
  ];
}
