// What one model wrote of a reply: its reasoning, its text, its calls and their tokens, under its name.

import { fill, h, onEnter } from "./dom.js";
import { count } from "./words.js";

// Bytes that are no whole character come as escapes.
const OPEN_CHARACTER = /\\x[c-f]\w(?:\\x[89ab]\w)*$/;
const FURTHER_BYTES = /^(?:\\x[89ab]\w)+/;

export class Passage {
  text = new Text();
  reasoning = new Text();
  calls = [];
  facts = {}; // of the latest request
  tokens = 0; // in all requests. Null if some were never counted
  tokenized = { tokens: [], token_strs: [], joined_texts: [], origins: [], control_ids: [] };
  #reasoningBlock = h(
    "details.reasoning",
    { open: true, hidden: true },
    h("summary", "Reasoning"),
    h("div.text", { dir: "auto" }, this.reasoning),
  );
  #name = h("h3");
  #facts = h("p.facts");
  #onResult;
  element = h(
    "section.passage",
    h("header", this.#name, this.#facts),
    this.#reasoningBlock,
    h("div.text.answer", { dir: "auto" }, this.text),
  );

  /** `saved` is what `toJSON` gave. */
  constructor(onResult, saved) {
    this.#onResult = onResult;
    if (!saved) return;
    this.add(saved);
    this.tokens = saved.tokens;
    this.calls.forEach((call, at) => (call.result.value = saved.results[at]));
    this.showFacts(saved.facts);
  }

  toJSON() {
    const calls = this.calls.map((call, index) => ({ index, ...call.inMessage }));
    const delta = { content: this.text.data, reasoning_content: this.reasoning.data, tool_calls: calls };
    const { tokenized, tokens, facts } = this;
    return { delta, tokenized, tokens, facts, results: this.calls.map((call) => call.result.value) };
  }

  get isEmpty() {
    return !this.text.length && !this.reasoning.length && !this.calls.length;
  }

  add({ delta: { content = "", reasoning_content: reasoning = "", tool_calls: calls = [] }, tokenized }) {
    this.text.appendData(content);
    this.reasoning.appendData(reasoning);
    if (reasoning) this.#reasoningBlock.hidden = false;
    for (const { index, id, function: called } of calls) {
      if (id) this.#addCall(index, new Call(id, called.name, this.#onResult));
      this.calls[index].arguments.appendData(called.arguments);
    }
    const seam = this.tokenized.tokens.length;
    for (const [name, list] of Object.entries(this.tokenized)) {
      for (const each of tokenized?.[name] ?? []) list.push(each);
    }
    joinCharacter(this.tokenized.joined_texts, seam);
  }

  #addCall(index, call) {
    this.element.append((this.calls[index] = call).element);
    this.calls.forEach((each, at) => each.setNumber(this.calls.length > 1 && at + 1));
  }

  showFacts({ asked, model = asked, backend, requestId, finishReason }) {
    this.facts = { asked, model, backend, requestId, finishReason };
    const facts = [backend, finishReason && this.tokens && count(this.tokens, "token"), finishReason];
    fill(this.#name, model === asked ? model : `${model}, for ${asked}`);
    fill(this.#facts, facts.filter(Boolean).join(" · "), requestId && h("code", { title: "x-request-id" }, requestId));
  }
}

/** A cut may split a character between two requests, and neither of them can spell it. */
function joinCharacter(texts, seam) {
  const [rest] = texts[seam]?.match(FURTHER_BYTES) ?? [];
  if (!rest) return;
  const first = texts.findLastIndex((text, at) => at < seam && text !== null);
  const start = texts[first]?.match(OPEN_CHARACTER);
  if (!start) return;
  let character = start[0] + rest;
  try {
    character = decodeURIComponent(character.replaceAll("\\x", "%"));
  } catch {
    // It takes yet another request.
  }
  texts[first] = texts[first].slice(0, start.index) + character + texts[seam].slice(rest.length);
  texts[seam] = null;
}

class Call {
  arguments = new Text();
  result = h("textarea", { rows: 1, dir: "auto", hidden: true });
  #title = h("h4");

  constructor(id, name, onResult) {
    Object.assign(this, { id, name });
    onEnter(this.result, () => onResult(this));
    this.element = h("div.call", this.#title, h("div.text", this.arguments), this.result);
  }

  /** Several calls of one reply may have the same name. */
  setNumber(number) {
    fill(this.#title, number ? `Call ${number} of ` : "Call of ", h("code", this.name));
    this.result.ariaLabel = this.result.placeholder = `Result of ${this.name}${number ? `, call ${number}` : ""}`;
  }

  get inMessage() {
    return { id: this.id, type: "function", function: { name: this.name, arguments: this.arguments.data } };
  }

  get resultMessage() {
    return { role: "tool", tool_call_id: this.id, content: this.result.value, label: this.result.ariaLabel };
  }
}
