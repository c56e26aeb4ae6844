// The keys in the Fleet view: what each has used, and what its limits leave it.

import { h } from "./dom.js";
import { badge } from "./findings.js";
import { terms } from "./traits.js";
import { count, number } from "./words.js";

export function keySection({ keys, key_count: all }) {
  const which = keys.length < all ? `The ${keys.length} busiest of ${number(all)}. ` : "";
  const header = h("header", h("h2", "Keys"), h("span.aside", `${which}Totals are since this gateway started.`));
  return h("section.served.named", header, terms(keys.map((key) => [key.name, about(key)])));
}

function about({ admin, expires, has_expired: hasExpired, requests, truncations, limits, ...tokens }) {
  const totals = [
    count(requests, "request"),
    count(tokens.prompt_tokens, "prompt token"),
    count(tokens.completion_tokens, "reply token"),
    `${number(truncations)} cut`,
  ];
  const marks = [admin && badge("admin"), hasExpired && badge("expired"), expires && `Until ${expires.slice(0, 10)}`];
  return [
    h("div", totals.join(" · "), marks.filter(Boolean).map((mark) => [" ", mark])),
    limits ? Object.entries(limits).map(limitLine) : h("div", badge("warning"), " Its quota cannot be read now."),
  ];
}

function limitLine([setting, standing]) {
  if (!standing) return null;
  const [unit, period] = setting.split("_per_");
  const words = `${number(standing.remaining)} of ${number(standing.limit)} ${unit} a ${period} left`;
  return h("div", standing.remaining === 0 && [badge("spent"), " "], words);
}
