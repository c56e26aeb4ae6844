// The panels beside the chat: the tokens that a request sent and got, as that request itself reported them.

import { tokenize } from "./api.js";
import { contextBar } from "./context.js";
import { byId, fill, h } from "./dom.js";
import { asSent, withFileName } from "./messages.js";
import { TokenList } from "./tokens.js";
import { count, notice, number, problem } from "./words.js";

const TOO_LONG = /length is (\d+) tokens(?:, of which a prompt may take (\d+))?\. This prompt has (\d+) tokens/;
const [caption, context, notes] = ["prompt-caption", "context", "prompt-notes"].map(byId);
const [writtenPanel, writtenCaption, writtenNotes] = ["written", "written-caption", "written-notes"].map(byId);
const promptTokens = new TokenList(byId("prompt"), "Prompt tokens", { isPrompt: true });
const replyTokens = new TokenList(writtenPanel, "Reply tokens");
let previewing = null;

const note = (words) => h("p.callout.notice", words);

export function clearPanels() {
  previewing?.abort();
  promptTokens.clear("The rendered prompt appears here, token by token.");
  replyTokens.clear("");
  for (const element of [caption, context, notes, writtenCaption, writtenNotes]) fill(element);
  writtenPanel.hidden = true;
}

clearPanels();

/** What a request would send. This alone asks /tokenize. */
export async function showPreview(request) {
  clearPanels();
  const { signal } = (previewing = new AbortController());
  fill(caption, "Tokenizing…");
  try {
    const prompt = await tokenize({ ...request, messages: request.messages.map(asSent) }, signal);
    if (signal.aborted) return;
    show("Preview for", { model: prompt.model, prompt, limit: request.max_tokens });
    notes.prepend(...prompt.notices.map(notice));
  } catch (error) {
    if (signal.aborted) return;
    fill(caption, "No tokens to show");
    fill(notes, error.status !== 401 && problem(withFileName(error, request.messages)));
  }
}

/** Takes a reply's `request`, at any time. */
export function showPrompt(request) {
  previewing?.abort();
  if (request.prompt || request.usage) return show("Last request to", request);
  fill(caption, "No tokens to show");
  const [found, length, most = length - 1, tokens] = request.outcome?.error?.message.match(TOO_LONG) ?? [];
  fill(context, found && contextBar({ length: Number(length), most: Number(most), prompt: Number(tokens) }));
  fill(notes);
  promptTokens.clear(found ? "No model got this prompt. Preview tokens shows it." : "The request listed no tokens.");
}

function show(verb, { model, prompt, usage, limit, contextLength, isContinued, notices = [] }) {
  const used = usage?.prompt_tokens ?? prompt.count;
  const [length, most] = [prompt?.max_model_len ?? contextLength, prompt?.max_prompt_tokens];
  const added = prompt ? prompt.count - prompt.tokens.length : 0;
  fill(caption, `${verb} ${model}: ${count(used, "token")}`);
  fill(context, contextBar({ length, most, prompt: used, written: usage?.completion_tokens, limit, isContinued }));
  const expansion = `A picture is one placeholder here. The engine expands it, which adds ${count(added, "token")}.`;
  fill(notes, added > 0 && note(expansion));
  if (prompt) promptTokens.show(prompt);
  else if (notices.includes("unverified")) promptTokens.clear("A hosted model's tokens are known only to its host.");
  else promptTokens.clear("The browser had no room to keep these tokens.");
}

export function showWritten({ passage: { tokenized, tokens: generated, facts }, request: { stop }, isEmpty }) {
  if (isEmpty) return;
  const own = tokenized.origins.filter((origin) => origin === "model").length;
  const inserted = tokenized.tokens.length - own;
  const total = generated ?? own;
  fill(
    writtenCaption,
    facts.model,
    total > 0 && `: ${count(total, "token")}`,
    inserted > 0 && `, and ${number(inserted)} by the gateway`,
  );
  fill(
    writtenNotes,
    own > 0 && total > own && note(`Not shown: ${number(total - own)} that the gateway took back, or never got.`),
    typeof stop === "string" && note(`They end with the stop string ${JSON.stringify(stop)}.`),
  );
  if (tokenized.tokens.length) replyTokens.show(tokenized);
  else replyTokens.clear(facts.finishReason ? "Its backend does not report tokens." : "It ended before they came.");
  writtenPanel.hidden = false;
}
