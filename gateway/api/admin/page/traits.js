// A model's reply format, defaults, fingerprint and adapters, and whether its replicas agree.

import { h } from "./dom.js";
import { badge } from "./findings.js";
import { visible } from "./visible.js";
import { count, withCode } from "./words.js";

const ROUTES = { embed: "/v1/embeddings", rerank: "/v1/rerank" };
const PARTS = { reasoning: "Reasoning", answer: "Answer", call: "Tool call" };

export const terms = (pairs) => h("dl.traits", pairs.map(([name, value]) => value && [h("dt", name), h("dd", value)]));

export function defaultsOf(defaults) {
  const settings = Object.entries(defaults).map(([name, value]) => `${name}: ${JSON.stringify(value)}`);
  return settings.length > 0 && h("code", settings.join(", "));
}

export const traits = (model) =>
  terms([
    ["Route", ROUTES[model.task] && h("code", ROUTES[model.task])],
    ...replyFormat(model),
    ["Defaults", defaultsOf(model.defaults)],
    ["Fingerprint", fingerprints(model)],
    ["Adapters", adapters(model)],
    ["Agreement", agreement(model)],
  ]);

function replyFormat({ task, replies, findings }) {
  if (task !== "generate") return [];
  if (!replies) return [["Replies", "It has no chat template, so it serves completions only."]];
  const doubt = findings.find(({ check, status }) => check === "replies" && status === "warning");
  const sample = (text) => (text ? h("code", visible(text)) : h("span.empty", "none"));
  return [
    ...Object.entries(PARTS).map(([part, name]) => [name, sample(replies[part])]),
    ["Format", doubt && [badge("warning"), " ", withCode(`${doubt.summary}. ${doubt.cause}`)]],
  ];
}

/** Replicas have different ones if they differ in what is served, such as in their quantization. */
function fingerprints({ replicas }) {
  const groups = Map.groupBy(replicas.filter((each) => each.provenance), (each) => each.provenance.system_fingerprint);
  const line = ([fingerprint, group]) => {
    const { system_fingerprint: _, model: __, ...parts } = group[0].provenance;
    const words = Object.entries(parts).flatMap(([name, value]) => (value ? `${name} ${value.slice(0, 16)}` : []));
    const where = groups.size > 1 && ` on ${namesOf(group)}`;
    return h("div", h("code", fingerprint), where, " ", h("span.empty", words.join(" · ")));
  };
  return groups.size > 0 && [...groups].map(line);
}

const namesOf = (replicas) => [...new Set(replicas.map((replica) => replica.name))].join(", ");

function adapters({ adapters: names, replicas }) {
  if (!names?.length) return null;
  const ready = replicas.filter((replica) => replica.state === "ready");
  return names.map((name) => {
    const having = ready.filter((replica) => replica.adapters.includes(name));
    const where = ` is on ${having.length} of ${count(ready.length, "ready replica")}`;
    if (!having.length) return h("div", badge("warning"), " ", h("code", name), `${where}, so its requests fail.`);
    return h("div", h("code", name), `${where}: ${namesOf(having)}`);
  });
}

/** A replica that is down keeps its vote, so the verdicts on the others rest on what it once said. */
function agreement({ replicas }) {
  const scored = replicas.filter((replica) => replica.divergence != null);
  const down = scored.filter((replica) => replica.health === "down");
  const line = ({ name, findings }) => {
    const finding = findings.find(({ check }) => check === "agreement");
    const mark = finding && badge(down.length && finding.status === "passed" ? "old" : finding.status);
    return finding && h("div", mark, " ", h("strong", name), ": ", withCode(finding.summary));
  };
  const age = down.length > 0 && h("div.empty", `This comparison is old: it is from before ${namesOf(down)} went down.`);
  return scored.length > 0 && [age, scored.filter((replica) => !down.includes(replica)).map(line)];
}
