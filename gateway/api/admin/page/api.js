// The gateway's public routes.

import { currentKey, noteAnswer } from "./key.js";

const ROOT = new URL("..", import.meta.url);
const PATIENCE_MS = 10_000;

class GatewayError extends Error {
  constructor({ message, code, param }, response) {
    super(message);
    this.code = code;
    this.param = param;
    this.status = response?.status;
    this.retryAfter = response?.headers.get("retry-after");
  }
}

async function request(path, { body, signal } = {}) {
  const key = currentKey();
  const response = await fetch(new URL(path, ROOT), {
    method: body ? "POST" : "GET",
    headers: { ...(key && { authorization: `Bearer ${key}` }), ...(body && { "content-type": "application/json" }) },
    body: body && JSON.stringify(body),
    cache: "no-store",
    signal,
  }).catch(() => {
    throw new GatewayError({ message: "The gateway does not answer." });
  });
  const answer = response.ok ? null : await response.json().catch(() => null); // a proxy's error is not JSON
  if (key === currentKey()) noteAnswer(response, answer?.error);
  if (response.ok) return response;
  throw new GatewayError(answer?.error ?? { message: `The answer was HTTP ${response.status}.` }, response);
}

const describe = (headers) => ({
  model: decodeURIComponent(headers.get("x-gateway-model") ?? ""),
  backend: headers.get("x-gateway-backend"),
  requestId: headers.get("x-request-id"),
  notices: headers.get("x-gateway-notice")?.split(", ") ?? [],
});

export const listModels = async () => (await (await request("v1/models")).json()).data;

export const fleetStatus = async () =>
  (await request("admin/status?keys=true", { signal: AbortSignal.timeout(PATIENCE_MS) })).json();

/** The status of /readyz, or 0 if there is no answer. */
export const readiness = () =>
  fetch(new URL("readyz", ROOT), { cache: "no-store", signal: AbortSignal.timeout(PATIENCE_MS) }).then(
    (response) => response.status,
    () => 0,
  );

export async function tokenize(parameters, signal) {
  const response = await request("tokenize", { body: { ...parameters, return_token_strs: true }, signal });
  return { ...(await response.json()), ...describe(response.headers) };
}

/** Yields the reply's chunks. Before them, and whenever a header changes, it yields {about}. */
export async function* streamChat(parameters, signal) {
  const body = { ...parameters, stream: true, stream_options: { include_usage: true }, return_token_strs: true };
  const response = await request("v1/chat/completions", { body, signal });
  const headers = new Headers(response.headers);
  yield { about: describe(headers) };
  for await (const line of linesOf(response)) {
    const [, name, value] = line.match(/^: (x-[\w-]+): (.*)/) ?? [];
    if (name) {
      headers.set(name, value); // one that changed after the stream began comes as a comment
      yield { about: describe(headers) };
    } else if (line === "data: [DONE]") {
      return;
    } else if (line.startsWith("data: ")) {
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new GatewayError(chunk.error);
      yield chunk;
    }
  }
  throw new GatewayError({ message: "The connection closed before the reply ended." });
}

async function* linesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    yield* lines;
  }
}
