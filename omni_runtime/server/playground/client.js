// The server's HTTP API. Paths are relative, so the page also works under a proxy's prefix.

const KEY_ITEM = "omni-runtime-api-key";

export class ServerError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

let apiKey = "";
try {
  apiKey = sessionStorage.getItem(KEY_ITEM) ?? "";
} catch {} // Storage is blocked: the key then lasts until the page is reloaded.

export const hasKey = () => apiKey !== "";

export function setKey(key) {
  apiKey = key;
  try {
    sessionStorage.setItem(KEY_ITEM, key);
  } catch {}
}

async function request(path, options = {}) {
  const headers = { ...options.headers, ...(apiKey && { Authorization: `Bearer ${apiKey}` }) };
  const response = await fetch(path, { ...options, headers, cache: "no-store" }).catch(lost);
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  const message = body?.error?.message ?? `The server answered with status ${response.status}.`;
  throw new ServerError(message, response.status);
}

function lost(error) {
  throw error.name === "AbortError" ? error : new ServerError("The server cannot be reached.");
}

export const getJson = async (path) => (await request(path)).json();

/** Yields the chunks of a streamed chat completion. */
export async function* streamChat(body, signal) {
  const response = await request("v1/chat/completions", {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({ ...body, stream: true, stream_options: { include_usage: true } }),
    signal,
  });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(lost);
    if (done) throw new ServerError("The reply broke off before its end.");
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      signal.throwIfAborted();
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new ServerError(chunk.error.message);
      yield chunk;
    }
  }
}
