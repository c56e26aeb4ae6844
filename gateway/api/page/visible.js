// Shows the characters of a token that would be invisible, or would reorder their neighbours.

import { h } from "./dom.js";

const INVISIBLE = /( +|[\p{C}\p{Z}\p{Default_Ignorable_Code_Point}])/u;
const SIGNS = { "\n": "\\n", "\r": "\\r", "\t": "\\t" };

function signFor(text) {
  if (text.startsWith(" ")) return "·".repeat(text.length);
  return SIGNS[text] ?? `U+${text.codePointAt(0).toString(16).toUpperCase().padStart(4, "0")}`;
}

export const visible = (text) => text.split(INVISIBLE).map((part, at) => (at % 2 ? h("span.sign", signFor(part)) : part));
