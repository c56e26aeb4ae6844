// Numbers and the gateway's codes, in words.

import { h } from "./dom.js";

export const number = new Intl.NumberFormat("en").format;

export const count = (amount, noun) => `${number(amount)} ${noun}${amount === 1 ? "" : "s"}`;

/** At most so many UTF-16 units, and no part of what a reader sees as one character. */
export function beginning(text, units) {
  return text.length > units ? text.slice(0, new Intl.Segmenter().segment(text).containing(units).index) : text;
}

const CAUSES = {
  request_limit: "the request's limit",
  configured_limit: "a limit in the configuration",
  context_window: "the end of the context window",
  backend_limit: "a limit of the backend",
  loop: "stop_loops",
  stop_string: "a stop string",
  stop_token: "a stop token",
};
const CUTS = { text: "The text", json: "The JSON", tool_call: "A tool call", reasoning: "The reasoning" };

/** `tokens` are those of the whole reply, or null. */
export function truncationCallout({ cause, cut, looping, setting }, tokens) {
  const after = tokens ? ` after ${count(tokens, "token")}` : "";
  const words = `${CUTS[cut] ?? "The reply"} was cut${after} by ${CAUSES[cause] ?? "a limit"}.`;
  const where = setting && ` The setting is ${setting}.`;
  const loop = looping && " It repeats itself, so more tokens will not help.";
  return h("p.callout.warn", h("span", h("code", cause), " ", words, where, loop));
}

const NOTICES = {
  unverified: "A hosted model answered. The gateway cannot check its tokens.",
  model_fallback: "The alias's first model could not take this request, so one of its fallbacks did.",
  parameter_ignored: "A parameter of the request was left out, and had no effect.",
  priority_clamped: "The priority was lowered to what this key may ask for.",
  history_trimmed: "The oldest turns were left out, so that the prompt fits.",
  messages_merged: "The chat template does not take these messages as they are, so they were joined or rearranged.",
  name_dropped: "The chat template has no place for a message's name.",
  tools_completed: "The chat template needs fields that a tool lacks, so the gateway filled them in.",
  tool_dropped: "A tool that the gateway cannot offer to the model was left out.",
  strict_not_enforced: "A tool's arguments were not held to its schema.",
  schema_relaxed: "No grammar can enforce some keywords of the schema, so the reply may break those.",
  call_regenerated: "A call's arguments broke the tool's schema, so the model wrote them again under a grammar.",
  effort_adjusted: "The model has no such reasoning effort, so the nearest one was used.",
  reasoning_skipped: "The prompt ends with a closed reasoning block, so the model answers without reasoning.",
  reasoning_capped: "The reasoning reached its own limit, so the gateway closed it and the model answered.",
  reasoning_restored: "The model got its own earlier reasoning back, which the request had left out.",
  unexplained_marker: "The reply has a control token or a marker that the model's format does not explain.",
  bytes_replaced: "The model wrote bytes that are not UTF-8, and a replacement character stands for them.",
  sampling_restarted: "The reply went on in a new generation, where the seed or the penalties began again.",
  reply_retokenized: "A long reply went on from its own text, which TGI split into other tokens than the model wrote.",
  schema_broken: "The answer does not fit its schema, although the engine had a grammar for it.",
  schema_bound_reached: "A string or a list ends exactly at its schema's bound, so the grammar may have cut it short.",
  schema_narrowed: "This backend's grammar cannot write some characters that the schema allows.",
  image_changed: "An image's URL no longer gives what the model first saw.",
  logprobs_processed: "This backend takes logprobs after the sampling settings, so they are not the model's own.",
  prompt_not_penalized: "This backend applies the repetition penalty to the reply only, and not to the prompt.",
  response_not_stored: "The response was not stored, so a later request cannot refer to it.",
  input_truncated: "An input was longer than the model takes, and was cut.",
  prefix_missing: "An input has none of the prefixes that the model was trained with.",
  max_tokens_clamped: "The token limit was lowered to what the model allows.",
  markers_neutralized: "This backend takes text, so each typed marker got a zero-width space to keep it text.",
  characters_lost: "The tokenizer drops or changes some characters of this prompt.",
  content_dropped: "A part of a message was left out, since the chat template or the model cannot take it.",
  billing_header_dropped: "The billing line at the top of the instructions was left out, so that prompts share a prefix.",
};

/** The gateway's messages put names in backticks. */
export const withCode = (text) => text.split(/`([^`]+)`/).map((part, at) => (at % 2 ? h("code", part) : part));

export const notice = (code) => h("p.callout.notice.warn", h("span", h("code", code), " ", NOTICES[code]));

// An error's advice is written for an API's client. These say what to do on this page instead.
const SHORTEN = "Shorten your message, or start a new chat.";
const ADVICE = [
  [/Shorten it, or have trim_history.*/, SHORTEN],
  [/(?<=to be counted)\.?$/, `. ${SHORTEN}`],
  [/^The body is larger than .*/, "$& Send less text or fewer pictures, or start a new chat."],
  [/\/admin\/status has the reason\./, "Fleet shows why, to an admin. If you are none, tell whoever runs this gateway."],
];

export function problem({ code, message, retryAfter }) {
  const words = ADVICE.reduce((text, [forClients, forPage]) => text.replace(forClients, forPage), message);
  const wait = retryAfter && ` Try again in ${retryAfter} s.`;
  return h("p.callout.bad", h("span", code && [h("code", code), " "], withCode(words), wait));
}
