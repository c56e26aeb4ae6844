// A prompt or a reply as tokens, coloured by their origins. It has pages, since a browser stalls on 100,000 elements.

import { button, fill, forScreenReaders, h } from "./dom.js";
import { visible } from "./visible.js";
import { count, number } from "./words.js";

const PAGE = 500;
const ORIGINS = { user: "Yours", template: "The template's", model: "The model's", gateway: "The gateway's" };

export class TokenList {
  #tokenized; // as `return_token_strs` gives it
  #kinds; // for each position: "control", "lookalike" or "plain"
  #first = 0; // the position at which the page begins
  #found = -1; // the position to which the legend last led
  #scroller;
  #range = h("span", { role: "status" });
  #legend = h("div.legend");
  #pager = h(
    "div.pager",
    { role: "group", "aria-label": "Pages of tokens" },
    button("«", () => this.#turnTo(0), { "aria-label": "First page" }),
    button("‹", () => this.#turnTo(this.#first - PAGE), { "aria-label": "Previous page" }),
    this.#range,
    button("›", () => this.#turnTo(this.#first + PAGE), { "aria-label": "Next page" }),
    button("»", () => this.#turnTo(Infinity), { "aria-label": "Last page" }),
  );
  #footer = h("footer", this.#legend, this.#pager);
  #isPrompt;

  constructor(panel, label, { isPrompt = false } = {}) {
    this.#isPrompt = isPrompt;
    this.#scroller = h("div.tokens", { role: "region", "aria-label": label, tabindex: 0 });
    panel.append(this.#scroller, this.#footer);
    if (isPrompt) this.#keepEndInSight();
  }

  /** The reply's panel takes room from this one, after the prompt is shown. */
  #keepEndInSight() {
    const scroller = this.#scroller;
    let height = 0;
    new ResizeObserver(() => {
      scroller.scrollTop += Math.max(0, height - scroller.clientHeight);
      height = scroller.clientHeight;
    }).observe(scroller);
  }

  clear(words) {
    this.#tokenized = null;
    this.#footer.hidden = true;
    fill(this.#scroller, h("p.empty", words));
  }

  show(tokenized) {
    if (tokenized === this.#tokenized && this.#isPrompt) return; // the reader keeps their place
    const { tokens, control_ids: controlIds, typed_markers: typed = [], origins } = tokenized;
    const controls = new Set(controlIds);
    const kinds = tokens.map((id) => (controls.has(id) ? "control" : "plain"));
    for (const [start, end] of typed) kinds.fill("lookalike", start, end);
    [this.#tokenized, this.#kinds, this.#found] = [tokenized, kinds, -1];
    const where = (isStart) => [...tokens.keys()].filter(isStart);
    const runsOf = (origin) => where((at) => origins[at] === origin && origins[at - 1] !== origin);
    const controlsAt = where((at) => kinds[at] === "control");
    fill(
      this.#legend,
      Object.entries(ORIGINS).map(([origin, label]) => this.#finder(`from-${origin}`, label, runsOf(origin))),
      this.#finder("control", count(controlsAt.length, "control token"), controlsAt),
      this.#finder("lookalike", `${count(typed.length, "look-alike")}, sent as text`, typed.map(([start]) => start)),
    );
    this.#pager.hidden = tokens.length <= PAGE;
    this.#footer.hidden = false;
    this.#turnTo(this.#isPrompt ? Infinity : 0); // what is new in a prompt is at its end
    if (this.#isPrompt) this.#scroller.scrollTop = this.#scroller.scrollHeight;
  }

  #finder(kind, label, positions) {
    if (!positions.length) return null;
    const goToNext = () => {
      this.#found = positions.find((at) => at > this.#found) ?? positions[0];
      this.#turnTo(this.#found - PAGE / 2);
      const token = this.#scroller.querySelectorAll(".id")[this.#found - this.#first].closest(".token");
      token.ariaCurrent = "true";
      token.scrollIntoView({ block: "center" });
    };
    return button([h(`i.${kind}`), label], goToNext, { title: "Go to the next one" });
  }

  #turnTo(position) {
    const texts = this.#tokenized.joined_texts;
    const first = (this.#first = Math.max(0, Math.min(position, texts.length - PAGE)));
    const end = Math.min(first + PAGE, texts.length);
    const runs = []; // of the positions of tokens that share a character
    for (let at = first; at < end; at++) {
      if (at === first || texts[at] !== null) runs.push([]);
      runs.at(-1).push(at);
    }
    fill(this.#scroller, h("div", { role: "list" }, runs.map((run) => this.#token(run))));
    fill(this.#range, `${number(first + 1)}–${number(end)} of ${number(texts.length)}`);
    this.#scroller.scrollTop = 0;
  }

  #token(run) {
    const { tokens, token_strs: pieces, joined_texts: texts, origins } = this.#tokenized;
    const [kind, origin] = [this.#kinds[run[0]], origins[run[0]]];
    // A page may begin inside a character.
    const text = texts[run[0]] ?? texts.findLast((each, at) => at < run[0] && each !== null);
    const title = [ORIGINS[origin], ...run.map((at) => `Position ${at}, piece ${pieces[at]}`)].join("\n");
    const token = h(
      `span.token.${kind}.from-${origin}`,
      { role: "listitem", title },
      origin !== origins[run[0] - 1] && forScreenReaders(`${ORIGINS[origin]}: `),
      kind !== "plain" && forScreenReaders(kind === "control" ? "control token " : "look-alike "),
      h("span.piece", visible(text)),
      h("span.ids", run.map((at) => h("span.id", tokens[at]))),
    );
    return [token, text.includes("\n") && h("br", { "aria-hidden": "true" })];
  }
}
