// The errors above the message box. Each has a source, which takes it back once its cause is gone.

import { byId, fillIfChanged, h } from "./dom.js";
import { problem } from "./words.js";

const errors = { models: null, options: null, pictures: null, storage: null, request: null };

export const hasProblem = (source) => Boolean(errors[source]);

export function setProblem(source, error) {
  errors[source] = error?.status === 401 ? null : error; // the key form speaks for a 401
  const all = Object.values(errors).filter(Boolean);
  const distinct = all.filter((each, at) => all.findIndex(({ message }) => message.startsWith(each.message)) === at);
  fillIfChanged(byId("chat-problem"), distinct.length ? h("div", distinct.map(problem)) : null);
}
