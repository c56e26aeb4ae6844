// Two token sequences side by side, around the place where they part.

import { button, fill, forScreenReaders, h } from "./dom.js";
import { visible } from "./visible.js";
import { count, number } from "./words.js";

const [BEFORE, AFTER] = [3, 7];

export function differenceTable({ index, expected, actual }, sides) {
  const sequences = [expected, actual];
  const length = Math.max(expected.length, actual.length);
  const sharedEnd = sharedEndLength(expected, actual, index);

  function cells(tokens, at) {
    if (at >= tokens.length) return h("td.ended", { colspan: 2 }, at === tokens.length && "(ends)");
    // After one token too many, the rest is shifted but the same, and is not marked.
    const differs = expected[at]?.id !== actual[at]?.id && at < tokens.length - sharedEnd;
    const mark = differs ? ".differs" : "";
    return [h(`td.id${mark}`, differs && forScreenReaders("differs: "), tokens[at].id), h(`td${mark}`, visible(tokens[at].piece))];
  }

  function rows(from, to) {
    const positions = Array.from({ length }, (_, at) => at).slice(Math.max(0, from), to);
    const rowAt = (at) => [h("th", { scope: "row" }, at), sequences.map((tokens) => cells(tokens, at))];
    return positions.map((at) => h(at === index ? "tr.first" : "tr", rowAt(at)));
  }

  const body = h("tbody", rows(index - BEFORE, index + AFTER));
  let showsAll = false;
  const showAll = `Show all ${number(length)} positions`;
  const toggle = button(showAll, () => {
    showsAll = !showsAll;
    fill(body, showsAll ? rows(0, length) : rows(index - BEFORE, index + AFTER));
    fill(toggle, showsAll ? "Show the first difference only" : showAll);
  });
  const headings = sides.map((side, at) =>
    h("th", { scope: "colgroup", colspan: 2 }, side, " ", h("span", count(sequences[at].length, "token"))),
  );
  return h(
    "div.difference",
    h(
      "table",
      h("caption", `They part at position ${index}. Both are spelt in the gateway's vocabulary.`),
      h("colgroup", h("col.position")),
      sides.map(() => h("colgroup", h("col.id"), h("col"))),
      h("thead", h("tr", h("th", { scope: "col" }, forScreenReaders("Position")), headings)),
      body,
    ),
    body.children.length < length && toggle,
  );
}

function sharedEndLength(left, right, sharedStart) {
  const most = Math.min(left.length, right.length) - sharedStart;
  let length = 0;
  while (length < most && left.at(-1 - length).id === right.at(-1 - length).id) length++;
  return length;
}
