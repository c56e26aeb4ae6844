// Keeps the chat for the tab, so that it outlasts a reload.

import { setProblem } from "./problems.js";
import { recall, remember } from "./storage.js";

const ITEM = "gateway-chat";
const VERSION = 1; // the page that reads it may be a later release's
const TOO_LARGE = { message: "The browser has no room to keep this chat, so a reload would lose it." };

export function savedChat() {
  const saved = JSON.parse(recall(ITEM));
  return saved?.version === VERSION ? saved : null;
}

export function saveChat(chat) {
  const keep = (replacer) => remember(ITEM, JSON.stringify({ version: VERSION, ...chat }, replacer));
  // A prompt's tokens take many times the room of its text.
  const isKept = keep() || keep((name, value) => (name === "prompt" ? undefined : value));
  if (!isKept) remember(ITEM, null); // an older state must not come back as the chat
  setProblem("storage", isKept ? null : TOO_LARGE);
}
