// One reply as it is written, how it ended, and what can be done next: continue it, or answer its calls.

import { button, fill, h } from "./dom.js";
import { Passage } from "./passage.js";
import { notice, problem, truncationCallout } from "./words.js";

const ANNOUNCED_CHARACTERS = 1000;

export class Reply {
  error = null;
  #passages = [new Passage()]; // one more whenever another model goes on
  #notices = h("div");
  #ending = h("div.ending");
  #continue;
  #sendResults;
  #request = {}; // the latest: a continued reply takes several
  #unfinished = null; // the tokens of a character that the cut split, and whose they are

  constructor({ onContinue, onResults }) {
    const sendResults = () => onResults(this.#calls.map((call) => call.resultMessage));
    this.#continue = button("Continue", () => onContinue(this), { class: "primary" });
    this.#sendResults = button("Send results", sendResults, { class: "primary" });
    this.element = h("article.turn.assistant", this.#passage.element, this.#notices, this.#ending);
  }

  get #passage() {
    return this.#passages.at(-1);
  }

  /** Without one that was cut short, which no template should be given. */
  get #calls() {
    return this.#request.finishReason === "tool_calls" ? this.#passage.calls : this.#passage.calls.slice(0, -1);
  }

  #joined(part) {
    return this.#passages.map((passage) => passage[part].data).join("");
  }

  get isEmpty() {
    return this.#passages.length === 1 && this.#passage.isEmpty && !this.#passage.tokens;
  }

  get message() {
    return {
      role: "assistant",
      content: this.#joined("text"),
      reasoning_content: this.#joined("reasoning") || undefined,
      tool_calls: this.#calls.length ? this.#calls.map((call) => call.inMessage) : undefined,
    };
  }

  /** The tokens of the latest request, if it was answered. */
  get written() {
    const { asked, model, ids, finishReason } = this.#request;
    return finishReason || ids.length ? { asked, model, ids } : null;
  }

  /** A screen reader gets a reply once it has ended: token by token, it would stammer. */
  get announcement() {
    const text = this.#joined("text");
    const rest = text.length > ANNOUNCED_CHARACTERS ? "… The rest is in the conversation." : "";
    const ending = this.#ending.querySelector("span")?.textContent ?? "";
    return this.isEmpty ? "" : `${text.slice(0, ANNOUNCED_CHARACTERS)}${rest} ${ending}`;
  }

  /** Another model has other ids, and writes the character anew. */
  unfinishedIdsFor(name) {
    return this.#unfinished?.asked === name ? this.#unfinished.ids : undefined;
  }

  offerActions(isOffered) {
    const awaitsResults = isOffered && this.#request.finishReason === "tool_calls";
    this.#continue.hidden = !isOffered;
    this.#sendResults.closest("p")?.toggleAttribute("hidden", !isOffered);
    for (const call of this.#calls) call.result.hidden = !awaitsResults;
  }

  begin({ model: asked, response_format: format, tool_choice: choice }, contextLength) {
    this.#request = { asked, contextLength, hasGrammar: Boolean(format || choice), ids: [] };
    this.element.ariaBusy = "true";
    fill(this.#ending);
    if (this.isEmpty) this.#passage.showFacts(this.#request);
  }

  add({ about, choices: [choice] = [], usage }) {
    const request = this.#request;
    if (about) this.#describe(about);
    if (choice) {
      this.#passage.add(choice.delta);
      for (const id of choice.token_ids ?? []) request.ids.push(id);
      Object.assign(request, { finishReason: choice.finish_reason, truncation: choice.truncation });
      const isFallback = request.notices.includes("model_fallback"); // the alias may lead elsewhere next time
      this.#unfinished = isFallback ? null : { asked: request.asked, ids: choice.truncation?.unfinished_ids };
    }
    if (usage) {
      this.#passage.tokens += usage.completion_tokens;
      request.usage = usage;
    }
  }

  #describe(about) {
    const isFirst = !this.#request.model; // a later word corrects the name of the same text
    Object.assign(this.#request, about);
    if (isFirst && this.#passage.model !== about.model && !this.#passage.isEmpty) {
      this.#passages.push(new Passage());
      this.#notices.before(this.#passage.element);
    }
    this.#passage.model = about.model;
    this.#passage.showFacts(this.#request);
    fill(this.#notices, about.notices.map(notice));
  }

  end({ error = null, wasStopped = false } = {}) {
    const { truncation, backend, usage, finishReason } = this.#request;
    this.error = error;
    this.element.ariaBusy = "false";
    if (backend && !usage) this.#passage.tokens = NaN; // some were written, and never counted
    if (backend) this.#passage.showFacts(this.#request);
    let callout = null;
    if (error) callout = problem(error);
    else if (wasStopped) callout = h("p.callout", h("span", "You stopped this reply."));
    else if (truncation) callout = truncationCallout(truncation);
    const obstacle = this.#obstacleToContinuing();
    if (obstacle) callout?.firstChild.append(" ", obstacle);
    else callout?.append(this.#continue);
    if (finishReason === "tool_calls") {
      callout = h("p.callout", h("span", "The page runs no tool. Type what each call gives."), this.#sendResults);
    }
    fill(this.#ending, callout);
    this.offerActions(true);
  }

  #obstacleToContinuing() {
    const { truncation, usage, contextLength, hasGrammar } = this.#request;
    // The replica that wrote this may have a smaller window than another one of the model.
    const isFull = truncation?.cause === "context_window" && !(usage?.total_tokens < contextLength - 1);
    if (isFull) return "There is no room to continue: start a new chat.";
    if (truncation?.cause.startsWith("stop_")) return "Remove the stop, and ask again.";
    if (!hasGrammar && !this.#passage.calls.length && truncation?.cut !== "tool_call") return null;
    const remedy = truncation?.cause === "request_limit" ? "raise the token limit and ask again" : "ask again";
    return `A reply with a schema or a call cannot be continued: ${remedy}.`;
  }
}
