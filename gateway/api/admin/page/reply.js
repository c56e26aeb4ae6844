// One reply as it is written, how it ended, and what can be done next: continue it, ask again, or answer its calls.

import { button, fill, h } from "./dom.js";
import { Passage } from "./passage.js";
import { beginning, notice, problem, truncationCallout } from "./words.js";

const ANNOUNCED_CHARACTERS = 1000;

export class Reply {
  request = {}; // what is known of the latest: a continued reply takes several
  #passages; // one more whenever another model goes on
  #notices = h("div");
  #ending = h("div.ending");
  #actions;
  #unfinished = null; // the tokens of a character that the cut split, and whose they are

  /** `saved` is what `toJSON` gave. */
  constructor(actions, saved) {
    this.#actions = actions;
    this.#passages = (saved?.passages ?? [null]).map((each) => this.#newPassage(each));
    const passages = this.#passages.map((passage) => passage.element);
    this.element = h("article.turn.assistant", passages, this.#notices, this.#ending);
    if (!saved) return;
    [this.request, this.#unfinished] = [saved.request, saved.unfinished];
    this.end(saved.request.outcome ?? { wasStopped: true });
  }

  toJSON() {
    return { passages: this.#passages, request: this.request, unfinished: this.#unfinished };
  }

  #newPassage(saved) {
    return new Passage((call) => this.#takeResult(call), saved);
  }

  get passage() {
    return this.#passages.at(-1);
  }

  /** Without one that was cut short, which no template should be given. */
  get #calls() {
    return this.request.finishReason === "tool_calls" ? this.passage.calls : this.passage.calls.slice(0, -1);
  }

  #joined(part) {
    return this.#passages.map((passage) => passage[part].data).join("");
  }

  get isEmpty() {
    return this.#passages.length === 1 && this.passage.isEmpty && !this.passage.tokens;
  }

  /** It has not ended as it should, so the same question takes its place. */
  get isBroken() {
    return Boolean(this.request.truncation) || !this.request.finishReason;
  }

  get message() {
    return {
      role: "assistant",
      content: this.#joined("text"),
      reasoning_content: this.#joined("reasoning") || undefined,
      tool_calls: this.#calls.length ? this.#calls.map((call) => call.inMessage) : undefined,
    };
  }

  /** A screen reader gets a reply once it has ended: token by token, it would stammer. */
  get announcement() {
    const text = this.#joined("text");
    const said = beginning(text, ANNOUNCED_CHARACTERS);
    const ending = this.#ending.querySelector("span")?.textContent ?? "";
    return this.isEmpty ? "" : `${said}${said === text ? "" : "… The rest is in the conversation."} ${ending}`;
  }

  /** Another model has other ids, and writes the character anew. */
  unfinishedIdsFor(name) {
    return this.#unfinished?.asked === name ? this.#unfinished.ids : undefined;
  }

  offerActions(isOffered) {
    const awaitsResults = isOffered && this.request.finishReason === "tool_calls";
    const prompting = this.#ending.querySelector(this.request.finishReason === "tool_calls" ? "p" : ".actions");
    prompting?.toggleAttribute("hidden", !isOffered);
    for (const call of this.#calls) call.result.hidden = !awaitsResults;
  }

  focusResult() {
    this.#calls.find((call) => !call.result.hidden)?.result.focus();
  }

  /** Enter leads to the next call that has no result, and at the last it sends them all. */
  #takeResult(call) {
    const next = this.#calls.slice(this.#calls.indexOf(call) + 1).find((each) => !each.result.value);
    if (next) next.result.focus();
    else this.#sendResults();
  }

  #sendResults() {
    this.#actions.sendResults(this.#calls.map((call) => call.resultMessage));
  }

  begin({ model: asked, response_format: format, tool_choice: choice, max_tokens: limit }, contextLength) {
    const hasGrammar = Boolean(format || choice);
    this.request = { asked, limit, contextLength, hasGrammar, isContinued: !this.isEmpty, notices: [] };
    this.element.ariaBusy = "true";
    fill(this.#ending);
    if (this.isEmpty) this.passage.showFacts(this.request);
  }

  add({ about, tokenized_prompt: prompt, choices: [choice] = [], usage, notices }) {
    const request = this.request;
    if (about) this.#describe(about);
    if (prompt) request.prompt = prompt;
    if (notices) request.notices = notices;
    if (choice) {
      this.passage.add(choice);
      const { finish_reason: finishReason, stop_reason: stop, truncation } = choice;
      Object.assign(request, { finishReason, stop, truncation });
      const isFallback = request.notices.includes("model_fallback"); // the alias may lead elsewhere next time
      this.#unfinished = isFallback ? null : { asked: request.asked, ids: truncation?.unfinished_ids };
    }
    if (usage) {
      if (this.passage.tokens !== null) this.passage.tokens += usage.completion_tokens;
      request.usage = usage;
    }
  }

  #describe(about) {
    const isFirst = !this.request.model; // a later word corrects the name of the same text
    Object.assign(this.request, about);
    if (isFirst && this.passage.facts.model !== about.model && !this.passage.isEmpty) {
      this.#passages.push(this.#newPassage());
      this.#notices.before(this.passage.element);
    }
    this.passage.showFacts({ ...this.request, finishReason: null });
    fill(this.#notices, about.notices.map(notice));
  }

  end(outcome = {}) {
    const { backend, usage, notices } = Object.assign(this.request, { outcome });
    this.element.ariaBusy = "false";
    if (backend) {
      if (!usage) this.passage.tokens = null;
      this.passage.showFacts(this.request);
      fill(this.#notices, notices.map(notice));
    }
    fill(this.#ending, this.#callout(outcome));
    this.offerActions(true);
  }

  #callout({ error, wasStopped }) {
    const { truncation, finishReason, isContinued } = this.request;
    const actions = (...pairs) =>
      h("span.actions", pairs.map(([label, act], at) => button(label, act, { class: at ? null : "primary" })));
    if (finishReason === "tool_calls") {
      const words = "The page runs no tool. Type what each call gives, and press Enter.";
      return h("p.callout", h("span", words), actions(["Send results", () => this.#sendResults()]));
    }
    let callout;
    // The key form speaks for a 401.
    if (error?.status === 401) callout = h("p.callout", h("span", "This reply is not finished."));
    else if (error) callout = problem(error);
    else if (wasStopped) callout = h("p.callout", h("span", "You stopped this reply."));
    else if (truncation) callout = truncationCallout(truncation, isContinued ? this.passage.tokens : truncation.limit);
    else return null;

    const goOn = ["Continue", () => this.#actions.continueReply(this)];
    const again = ["Ask again", () => this.#actions.askAgain()];
    const obstacle = this.#obstacleToContinuing();
    if (obstacle) callout.firstChild.append(" ", obstacle);
    callout.append(obstacle ? actions(again) : truncation?.looping ? actions(again, goOn) : actions(goOn, again));
    return callout;
  }

  #obstacleToContinuing() {
    const { truncation, usage, contextLength, hasGrammar, notices } = this.request;
    // The replica that wrote this may have a smaller window than another one of the model.
    const isFull = truncation?.cause === "context_window" && !(usage?.total_tokens < contextLength - 1);
    if (isFull) return "There is no room to continue: start a new chat.";
    if (truncation?.cause.startsWith("stop_")) return "Remove the stop, and ask again.";
    const remedy = truncation?.cause === "request_limit" ? "raise the token limit and ask again" : "ask again";
    if (notices.includes("unverified")) return `A hosted model cannot continue a reply: ${remedy}.`;
    if (!hasGrammar && !this.passage.calls.length && truncation?.cut !== "tool_call") return null;
    return `A reply with a schema or a call cannot be continued: ${remedy}.`;
  }
}
