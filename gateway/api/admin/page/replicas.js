// One model in the Fleet view: a row for its files and one for each replica, each opening to its report.

import { h, setShare, setText } from "./dom.js";
import { badge, findingList, tally } from "./findings.js";
import { defaultsOf, terms, traits } from "./traits.js";
import { number, withCode } from "./words.js";

const DRAINING = "It is set to drain, so it gets no new requests. It can be stopped once its load is 0 on every gateway.";
const TASKS = { embed: "embeds", rerank: "reranks" };

const failure = (findings) => findings.find((finding) => finding.status === "failed");

export function modelSection(model) {
  const task = TASKS[model.task] && badge(TASKS[model.task]);
  const header = h("header", h("h2", model.name), task, h("code", model.model), h("span.aside.queued"));
  const replicas = model.replicas.map((replica) => replicaRow(model, replica));
  return h("section.served", header, !replicas.length && whyNoReplica(model), traits(model), filesRow(model), replicas);
}

export function hostedSection({ name, task, model, url, defaults }) {
  const marks = [badge("hosted"), TASKS[task] && badge(TASKS[task])];
  const header = h("header", h("h2", name), marks, h("code", model), h("span.aside.queued"));
  const about = [
    ["Host", h("code", url)],
    ["Defaults", defaultsOf(defaults)],
    ["Checks", "None. The gateway cannot see a hosted model's tokens."],
  ];
  return h("section.served", header, terms(about));
}

export function showHostedLoad(section, model) {
  setText(section.querySelector(".queued"), `${number(model.in_flight)} in flight`);
}

function whyNoReplica({ findings }) {
  const failed = failure(findings);
  const words = failed
    ? `It is not served, because its files failed the check \`${failed.check}\`: ${failed.summary}.`
    : "No replica was found. Check that the `url` of each backend with `discover` resolves to an address.";
  return h("p.callout.bad", h("span", withCode(words), " ", withCode(failed?.fix ?? "")));
}

export function showLoad(section, model) {
  setText(section.querySelector(".queued"), `${number(model.queued)} queued`);
  section.querySelectorAll(".load").forEach((load, at) => {
    const { in_flight: inFlight, capacity } = model.replicas[at];
    setText(load.querySelector(".value"), capacity ? `${number(inFlight)} / ${number(capacity)}` : "–");
    setShare(load.querySelector(".bar span"), capacity && inFlight / capacity);
  });
}

function filesRow({ name, findings }) {
  const key = JSON.stringify([name]);
  const verdict = failure(findings) ? "failed" : findings.length ? "passed" : "not checked";
  const cells = [title("Files", "tokenizer and chat template"), badge(verdict), checks(findings)];
  return row(key, verdict === "failed", cells, findingList(findings, ["Expected", "Actual"], key));
}

function replicaRow(model, replica) {
  const { name, type, url, quantization, state, health, problem, findings, context_length: context } = replica;
  const key = JSON.stringify([model.name, name, url]);
  const isOld = health === "down" && findings.length > 0;
  const about = [type, quantization, url ?? "in process"].filter(Boolean).join(" · ");
  const cells = [
    title(name, about),
    h("span.states", badge(state), state === "draining" && health !== "ready" && badge(health)),
    fact("span.fact", "Tier", replica.tier),
    fact("span.fact.load", "Load", "", h("span.bar", h("span"))),
    fact("span.fact", "Context", context ? number(context) : "–"),
    checks(findings, isOld),
  ];
  const repeatsFinding = health === "quarantined" && failure(findings);
  const report = [
    state === "draining" && h("p.callout.warn", DRAINING),
    health === "down" ? outage(replica, key) : problem && !repeatsFinding && h("p.callout.bad", problem),
    isOld && h("p.empty", "These checks are old: they ran before the replica went down."),
    h(isOld ? "div.old" : "div", findingList(findings, ["Gateway", "Backend"], key)),
  ];
  return row(key, health === "quarantined" || health === "down", cells, report);
}

/** A problem is the gateway's summary, and after a colon perhaps an exception in a library's words. */
function outage({ problem, url }, key) {
  const summary = problem.match(/^[^:(]+(?=: |$)/)?.[0];
  const remedy = url
    ? `Check that its engine runs at ${url}, and read the engine's log.`
    : "Read the gateway's log for why its engine does not run.";
  const words = [
    `This replica is down, and gets no requests. The last check found: ${summary ?? "an error"}. ${remedy}`,
    "The gateway keeps trying, and checks it again when it is back.",
  ];
  const details = h("details", { "data-key": `${key} error` }, h("summary", "The whole error"), h("p.probe", problem));
  return h("div.callout.bad.outage", h("p", withCode(words.join(" "))), summary !== problem && details);
}

const title = (name, about) => h("span.name", h("strong", name), " ", h("span.about", about));

const fact = (selector, label, value, more) => h(selector, h("span.label", label), " ", h("span.value", value), more);

const checks = (findings, isOld) => fact("span.fact.checks", isOld ? "Old checks" : "Checks", tally(findings));

function row(key, isFailing, cells, report) {
  const attributes = { "data-key": key, "data-failing": isFailing, open: isFailing };
  return h("details.row", attributes, h("summary", cells), h("div.report", report));
}
