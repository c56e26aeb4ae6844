// The bar that shows how much of the context window a request uses.

import { h, setShare } from "./dom.js";
import { count, number } from "./words.js";

/**
 * `most` is the longest prompt that leaves room for a reply.
 * `written` is undefined until the reply has ended. Until then, the bar shows the limit in its place.
 */
export function contextBar({ length, most, prompt, written, limit, isContinued }) {
  const used = prompt + (written ?? 0);
  if (!length) return h("p", `${count(used, "token")}. The context length is not known.`);
  const parts = [["for-prompt", "Prompt", prompt]];
  if (written !== undefined) parts.push(["for-reply", isContinued ? "Continuation" : "Reply", written]);
  else if (limit) parts.push(["for-limit", "Limit", limit]);

  const total = `${number(used)} of ${count(length, "token")}`;
  const meter = {
    role: "meter",
    "aria-label": "Context used",
    "aria-valuemax": length,
    "aria-valuenow": Math.min(used, length),
    "aria-valuetext": total,
  };
  const segments = parts.map(([kind, , tokens]) => setShare(h(`span.${kind}`), tokens / length));
  const excess = prompt - (most ?? length - 1);
  return [
    h(excess > 0 ? "div.bar.over" : "div.bar", meter, segments),
    h(
      "p",
      parts.map(([kind, label, tokens]) => h("span", h(`i.${kind}`), `${label} ${number(tokens)}`)),
      h("span.total", total, excess > 0 && h("strong", `, ${number(excess)} too many for a prompt`)),
    ),
  ];
}
