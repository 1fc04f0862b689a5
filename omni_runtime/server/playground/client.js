// The server's HTTP API. Paths are relative, so the page also works under a proxy's prefix.

import { keep, recall } from "./storage.js";

export const PATIENCE_MS = 8000;

/** With no `status`, the server was not heard from at all. */
export class ServerError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }

  get isOutage() {
    return this.status === undefined || this.status === 502; // The latter from a proxy.
  }
}

let apiKey = recall("api-key") ?? "";

export const getKey = () => apiKey;

export function setKey(key) {
  apiKey = key;
  keep("api-key", key);
}

async function request(path, body, signal) {
  const response = await fetch(path, {
    method: body ? "POST" : "GET",
    headers: {
      ...(body && { "Content-Type": "application/json" }),
      ...(apiKey && { Authorization: `Bearer ${apiKey}` }),
    },
    body: JSON.stringify(body),
    cache: "no-store",
    signal,
  }).catch(lost);
  if (response.ok) return response;
  const answer = await response.json().catch(() => null);
  const message = answer?.error?.message ?? `The server answered with status ${response.status}.`;
  throw new ServerError(message, response.status);
}

function lost(error) {
  if (error.name === "AbortError") throw error;
  const isHung = error.name === "TimeoutError";
  throw new ServerError(isHung ? "The server does not answer." : "The server cannot be reached.");
}

/** For the routes that answer at once. With a `body`, it is a POST. */
export async function fetchJson(path, body) {
  return (await request(path, body, AbortSignal.timeout(PATIENCE_MS))).json().catch(lost);
}

/** Yields the chunks of a streamed chat completion. */
export async function* streamChat(body, signal) {
  const streamed = { ...body, stream: true, stream_options: { include_usage: true } };
  const response = await request("v1/chat/completions", streamed, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(lost);
    if (done) throw new ServerError("The reply broke off before its end.", response.status);
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      signal.throwIfAborted();
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new ServerError(chunk.error.message, response.status);
      yield chunk;
    }
  }
}
