// The WebSocket of a call, which speaks OpenAI's Realtime protocol.

import { PATIENCE_MS, ServerError, fetchJson, getKey } from "../client.js";
import { RATE } from "../sound/pcm.js";

const MOST_OUTPUT_TOKENS = 4096; // The protocol's bound.
const FITS_A_SUBPROTOCOL = /^[\w!#$%&'*+.^`|~-]*$/;

function sessionFor({ system, speak, voice, maxTokens }) {
  const format = { type: "audio/pcm", rate: RATE };
  return {
    type: "realtime",
    instructions: system,
    output_modalities: [speak ? "audio" : "text"],
    max_output_tokens: maxTokens && Math.min(maxTokens, MOST_OUTPUT_TOKENS),
    audio: {
      input: { format, transcription: { delay: "low" }, turn_detection: { type: "semantic_vad" } },
      output: { format, voice },
    },
  };
}

/** A browser does not say why a handshake failed, so either request first shows up a wrong key. */
async function ticket() {
  if (!FITS_A_SUBPROTOCOL.test(getKey())) return (await fetchJson("v1/realtime/client_secrets", {})).value;
  // With the key itself, the call shares the typed chat's caches, so no picture is read twice.
  await fetchJson("v1/models");
  return getKey();
}

/** Resolves to the socket once the server has taken the call. */
export async function dial(settings) {
  const url = new URL("v1/realtime", document.baseURI);
  url.protocol = url.protocol.replace("http", "ws");
  const socket = new WebSocket(url, ["realtime", `openai-insecure-api-key.${await ticket()}`]);
  return new Promise((resolve, reject) => {
    const timer = setTimeout(() => fail(new ServerError("The server does not answer.")), PATIENCE_MS);
    function fail(error) {
      clearTimeout(timer);
      socket.close();
      reject(error);
    }
    const refuse = (reason) => fail(new Error(`The server refused the call: ${reason}.`));
    socket.onclose = ({ reason }) =>
      refuse(reason || "it may have too many, or a proxy may not pass WebSockets on");
    socket.onmessage = ({ data }) => {
      const { error } = JSON.parse(data);
      if (error) return refuse(error.message);
      clearTimeout(timer);
      socket.send(JSON.stringify({ type: "session.update", session: sessionFor(settings) }));
      resolve(socket);
    };
  });
}
