// The Try view: turns the form into requests, and hands the answers to the transcript and the panels of tokens.

import { streamChat } from "./api.js";
import { byId, fill, onEnter } from "./dom.js";
import { asSent, withFileName } from "./messages.js";
import { chosenCard, confirmModel, loadModels, startModels } from "./models.js";
import { fieldValues, sampling, setFieldValues, showDefaults, systemMessages, toolsAndSchema } from "./options.js";
import { clearPanels, showPreview, showPrompt, showWritten } from "./panels.js";
import { checkPictures, pictures, setPictures, startPictures } from "./pictures.js";
import { setProblem } from "./problems.js";
import { saveChat, savedChat } from "./saved.js";
import { Transcript } from "./transcript.js";

// Each makes way for another when it is used.
const FLEETING = "#send, #stop, .ending button, .call textarea";
const [view, form, draft, model] = ["try-view", "composer", "draft", "model"].map(byId);
const transcript = new Transcript({ continueReply, askAgain, sendResults });
let generation = null; // the AbortController of the reply that is being written

export function startTry() {
  startPictures(() => transcript.messages.flatMap((message) => message.pictures ?? []));
  startModels(() => {
    showDefaults(chosenCard()?.defaults);
    checkPictures();
  });
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    send();
  });
  onEnter(draft, () => form.requestSubmit());
  document.addEventListener("keydown", (event) => {
    if (event.key === "Escape" && !event.isComposing && !event.defaultPrevented && !view.hidden) generation?.abort();
  });
  view.addEventListener("input", () => setProblem("request", null)); // it was about another request
  view.addEventListener("click", ignoreSecondClick, { capture: true });
  byId("stop").addEventListener("click", () => generation?.abort());
  byId("preview").addEventListener("click", preview);
  byId("new-chat").addEventListener("click", () => {
    newChat();
    draft.focus();
  });
  byId("example").addEventListener("click", (event) => {
    draft.value = event.target.textContent;
    draft.focus();
    preview();
  });
  addEventListener("pagehide", save);
  restore(savedChat());
}

function save() {
  saveChat({ transcript, fields: fieldValues(), pictures: pictures() });
}

function restore(saved) {
  if (!saved) return;
  for (const { messages, reply } of saved.transcript) transcript.add(messages, reply);
  setFieldValues(saved.fields);
  setPictures(saved.pictures);
  if (transcript.last?.reply.isEmpty) putBack(transcript.pop().messages[0]);
  if (!transcript.last) return;
  showPrompt(transcript.last.reply.request);
  showWritten(transcript.last.reply);
}

/** The second half of a double click would land on the button that has taken the place. */
function ignoreSecondClick(event) {
  if (event.detail < 2 || !event.target.matches(`button:is(${FLEETING})`)) return;
  event.preventDefault();
  event.stopPropagation();
}

/** A request's parameters but its messages. Null if the form is not ready, and then the page says why. */
async function settings() {
  if (!model.value) await loadModels();
  if (!model.value || !form.reportValidity() || !checkPictures()) return null;
  const options = toolsAndSchema({ leadsToFault: true });
  return options && { model: model.value, ...options, ...sampling() };
}

const withHistory = (request, more) => ({ ...request, messages: [...systemMessages(), ...transcript.messages, ...more] });

const draftMessage = () => ({ role: "user", content: draft.value, pictures: pictures() });

// On request only: /tokenize counts against a key's requests a minute.
async function preview() {
  const request = await settings();
  if (request) showPreview(withHistory(request, [draftMessage()]));
}

async function send() {
  const request = await settings();
  const message = draftMessage();
  if (!request || generation || !(message.content || message.pictures.length)) return;
  draft.value = "";
  setPictures([]);
  const { messages, reply } = transcript.last ?? {};
  const isRetry = reply?.isBroken && JSON.stringify(messages) === JSON.stringify([message]);
  if (!(await exchange(request, [message], isRetry))) putBack(message);
}

/** To where it can be changed and sent again. A call's result is still in its own box. */
function putBack({ role, content, pictures: its }) {
  if (role !== "user") return;
  draft.value = [content, draft.value].filter(Boolean).join("\n");
  setPictures([...its, ...pictures()]);
}

async function sendResults(messages) {
  const request = await settings();
  if (request && !generation) await exchange(request, messages);
}

async function askAgain() {
  const request = await settings();
  if (request && !generation) await exchange(request, transcript.last.messages, true);
}

/** False if nothing was written, so that the conversation is as it was. A retry takes the last exchange's place. */
async function exchange(request, messages, isRetry = false) {
  if (document.activeElement.matches(FLEETING)) draft.focus({ preventScroll: true });
  const replaced = isRetry && transcript.pop();
  const mayAnswer = messages[0].role === "tool" && { tool_choice: undefined }; // one that must call never could
  const whole = withHistory({ ...request, ...mayAnswer }, messages);
  const reply = transcript.add(messages);
  await generate(whole, reply);
  if (!reply.isEmpty || transcript.last?.reply !== reply) return true;
  transcript.pop();
  if (replaced) transcript.push(replaced);
  const { error } = reply.request.outcome;
  setProblem("request", error);
  if (error?.code === "model_not_found") loadModels();
  return false;
}

async function continueReply(reply) {
  const request = await settings();
  if (!request || generation) return;
  const noGrammar = { tool_choice: undefined, response_format: undefined }; // none can begin in the middle of a reply
  const rest = { ...request, ...noGrammar, continue_final_message: true };
  await generate(withHistory({ ...rest, unfinished_ids: reply.unfinishedIdsFor(request.model) }, []), reply);
}

async function generate(request, reply) {
  const { signal } = (generation = new AbortController());
  showBusy(true);
  confirmModel();
  setProblem("request", null);
  fill(byId("announcement"));
  clearPanels();
  reply.begin(request, chosenCard().max_model_len);
  try {
    for await (const chunk of streamChat({ ...request, messages: request.messages.map(asSent) }, signal)) {
      reply.add(chunk);
      if (chunk.tokenized_prompt) showPrompt(reply.request);
    }
    reply.end();
  } catch (error) {
    reply.end(signal.aborted ? { wasStopped: true } : { error: withFileName(error, request.messages) });
  }
  generation = null;
  showBusy(false);
  if (!reply.element.isConnected) return; // the chat was cleared
  showPrompt(reply.request);
  showWritten(reply);
  fill(byId("announcement"), reply.announcement);
  if (!draft.value && document.activeElement.matches("body, #draft")) reply.focusResult();
  save();
}

function showBusy(isBusy) {
  // What was pressed is about to go, and would take the focus with it.
  if (document.activeElement.matches(FLEETING)) draft.focus({ preventScroll: true });
  byId("send").hidden = isBusy;
  byId("stop").hidden = !isBusy;
}

function newChat() {
  generation?.abort();
  transcript.clear();
  clearPanels();
  setProblem("request", null);
  checkPictures();
  save();
}

/** Leaves nothing of what the reader typed, for whoever uses the tab next. */
export function forgetChat() {
  setFieldValues({});
  setPictures([]);
  fill(byId("announcement"));
  newChat();
}
