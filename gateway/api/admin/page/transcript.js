// The conversation: what is shown of it, and the messages that the next request carries.

import { button, byId, fill, h } from "./dom.js";
import { thumbnail } from "./pictures.js";
import { Reply } from "./reply.js";
import { beginning, count } from "./words.js";

const FOLDED_CHARACTERS = 800;
const NEAR_END_PIXELS = 40;

export class Transcript {
  #exchanges = [];
  #turns = byId("turns");
  #followsEnd = true;
  #actions;

  /** `actions` are what a reply's buttons do. */
  constructor(actions) {
    this.#actions = actions;
    const scroller = byId("transcript");
    let lastTop = 0;
    scroller.addEventListener("scroll", () => {
      // Only the reader scrolls up. Text that arrives also moves the end away, and must not end the following.
      const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_END_PIXELS;
      if (isAtEnd || scroller.scrollTop < lastTop) this.#followsEnd = isAtEnd;
      lastTop = scroller.scrollTop;
    });
    const observer = new ResizeObserver(() => {
      if (this.#followsEnd) scroller.scrollTop = scroller.scrollHeight;
    });
    observer.observe(this.#turns);
    observer.observe(scroller);
  }

  /** Only the last prompt is ever shown, and each has all that came before it. */
  toJSON() {
    return this.#exchanges.map(({ messages, reply }) => {
      const prompt = reply === this.last.reply ? reply.request.prompt : undefined;
      return { messages, reply: { ...reply.toJSON(), request: { ...reply.request, prompt } } };
    });
  }

  get messages() {
    return this.#exchanges.flatMap(({ messages, reply }) => [...messages, reply.message]);
  }

  get last() {
    return this.#exchanges.at(-1);
  }

  /** `messages` are the user's one, or the results of calls. `saved` is a reply, as `toJSON` gave it. */
  add(messages, saved) {
    const reply = new Reply(this.#actions, saved);
    this.push({ messages, reply, element: h("div", messages.map(userTurn), reply.element) });
    return reply;
  }

  push(exchange) {
    this.last?.reply.offerActions(false);
    delete this.#exchanges.at(-2)?.reply.request.prompt;
    this.#exchanges.push(exchange);
    this.#turns.append(exchange.element);
    this.#followsEnd = true;
  }

  pop() {
    const exchange = this.#exchanges.pop();
    exchange.element.remove();
    this.last?.reply.offerActions(true);
    return exchange;
  }

  clear() {
    this.#exchanges = [];
    fill(this.#turns);
  }
}

function userTurn({ content: text, pictures = [], label = "You" }) {
  const folded = beginning(text, FOLDED_CHARACTERS);
  const body = h("div.text", { dir: "auto" }, folded);
  let isFolded = true;
  const unfold = `Show all ${count([...text].length, "character")}`;
  const toggle = button(unfold, () => {
    isFolded = !isFolded;
    fill(body, isFolded ? folded : text);
    fill(toggle, isFolded ? unfold : "Show the beginning only");
  });
  const head = [h("header", h("h3", label)), h("div.pictures", pictures.map(thumbnail))];
  return h("article.turn.user", head, text && body, folded !== text && toggle);
}
