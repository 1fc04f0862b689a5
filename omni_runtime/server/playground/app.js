// The conversation, and the connection to the server.

import { preview, restoreAttachments, takeAttachments, toPart } from "./attachments.js";
import { getJson, hasKey, setKey, streamChat } from "./client.js";
import { byId, element, fromTemplate, showError } from "./dom.js";
import { finishRecording } from "./recorder.js";
import { Reply } from "./reply.js";
import { watchStages } from "./stages.js";

const RECONNECT_MS = 3000;
const NEAR_END_PX = 80;

const input = byId("prompt");
const log = byId("log");

let history = [];
/** How many of its clips and sound tracks the server last heard. */
let heardInHistory = 0;
/** The turn that is streaming or being spoken: `{ aborter, done }`. */
let turn = null;
let followReply = true;

async function connect() {
  try {
    const [served] = (await getJson("v1/models")).data;
    const speaks = served.output_modalities.includes("audio");
    const voices = speaks ? (await getJson("v1/audio/voices")).voices : [];
    // With no voice named, the server may choose one by the reply's language.
    const automatic = voices.length > 1 ? [new Option("Automatic", "")] : [];
    byId("voice").replaceChildren(...automatic, ...voices.map((name) => new Option(name, name)));
    byId("voice").disabled = byId("speak").disabled = !speaks;
    byId("speak").checked &&= speaks;
    byId("model").textContent = served.id;
    watchStages();
  } catch (error) {
    byId("model").textContent = error.message;
    if (error.status === 401) askForKey();
    else setTimeout(connect, RECONNECT_MS);
  }
}

function askForKey() {
  byId("change-key").hidden = false;
  byId("key-note").textContent = hasKey() ? "The server refused that key." : "It is kept in this tab only.";
  byId("key").value = "";
  byId("key-dialog").showModal();
}

function requestFor(message) {
  const number = (id) => (byId(id).value === "" ? undefined : byId(id).valueAsNumber);
  const system = byId("system").value.trim();
  return {
    messages: [...(system ? [{ role: "system", content: system }] : []), ...history, message],
    temperature: number("temperature"),
    max_completion_tokens: number("max-tokens"),
    modalities: ["text"],
    ...(byId("speak").checked && {
      modalities: ["text", "audio"],
      audio: { voice: byId("voice").value || undefined, format: "pcm16" },
    }),
    ...(byId("hear").checked && { mm_processor_kwargs: { use_audio_in_video: true } }),
  };
}

async function send() {
  if (!byId("options").checkValidity()) {
    byId("settings").open = true;
    return byId("options").reportValidity();
  }
  await finishRecording();
  const text = input.value.trim();
  const attachments = takeAttachments();
  if (!text && !attachments.length) return;
  input.value = "";
  // A new message interrupts the last reply, which first takes its place in the history.
  const aborter = new AbortController();
  turn = { aborter, done: stop().then(() => answer(text, attachments, aborter.signal)) };
}

async function stop() {
  turn?.aborter.abort();
  await turn?.done;
}

async function answer(text, attachments, signal) {
  const question = fromTemplate("user-template");
  question.querySelector(".media").append(...attachments.map(preview));
  question.querySelector(".text").textContent = text;
  const reply = new Reply(byId("speak").checked);
  log.append(question, reply.view);
  followReply = true;
  showError("");
  setActivity("Answering…");
  const stopped = new Promise((resolve) => signal.addEventListener("abort", resolve));

  const message = { role: "user", content: [] };
  let failed = false;
  let numHeard = heardInHistory;
  try {
    message.content = await Promise.all(attachments.map(toPart));
    if (text) message.content.push({ type: "text", text });
    watchStages();
    for await (const chunk of streamChat(requestFor(message), signal)) {
      if (chunk.heard) showHeard(question, attachments, chunk.heard);
      numHeard = chunk.heard?.length ?? numHeard;
      reply.add(chunk);
    }
    reply.view.ariaBusy = "false";
    setActivity("Speaking…");
    await Promise.race([reply.player?.ended(), stopped]);
  } catch (error) {
    if (!signal.aborted) {
      showError(error.message);
      if (error.status === 401) askForKey();
      failed = true;
    }
  }
  reply.player?.stop();
  if (failed && !reply.text) {
    // Back into the editor: left in the history, a bad file would fail every later turn too.
    question.remove();
    reply.view.remove();
    input.value = [text, input.value].filter(Boolean).join("\n");
    restoreAttachments(attachments);
  } else {
    if (failed || signal.aborted) reply.show(failed ? "Failed" : "Stopped");
    reply.finish();
    history.push(message, { role: "assistant", content: reply.text.trim() });
    heardInHistory = numHeard;
  }
  setActivity("");
}

/** `heard` covers the whole conversation. Each clip is in it, but not each video. */
function showHeard(question, attachments, heard) {
  const count = (...kinds) => attachments.filter(({ kind }) => kinds.includes(kind)).length;
  const own = Math.min(Math.max(heard.length - heardInHistory, count("audio")), count("audio", "video"));
  for (const words of heard.slice(heard.length - own)) {
    const textContent = words.trim() ? `“${words.trim()}”` : "No words were heard.";
    question.querySelector(".heard").append(element("li", { textContent, dir: "auto" }));
  }
}

function setActivity(text) {
  byId("activity").textContent = text;
  if (!text && document.activeElement === byId("stop")) input.focus();
  byId("stop").disabled = !text;
}

async function newChat() {
  await stop();
  for (const media of log.querySelectorAll("[src]")) URL.revokeObjectURL(media.src);
  history = [];
  heardInHistory = 0;
  log.replaceChildren();
  showError("");
  input.focus();
}

// The view follows a growing reply until the reader scrolls up.
let lastTop = 0;
const scroller = byId("scroller");
scroller.onscroll = () => {
  const nearEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_END_PX;
  followReply = nearEnd || (followReply && scroller.scrollTop >= lastTop);
  lastTop = scroller.scrollTop;
};
new ResizeObserver(() => {
  if (followReply) scroller.scrollTop = scroller.scrollHeight;
}).observe(log);

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  send();
};
input.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
};
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !document.querySelector("dialog[open]")) stop();
});
byId("stop").onclick = stop;
byId("microphone").addEventListener("click", stop); // Or it would record the reply.
byId("new-chat").onclick = newChat;
byId("options").onsubmit = (event) => event.preventDefault();
byId("change-key").onclick = askForKey;
byId("key-dialog").querySelector("form").onsubmit = (event) => {
  event.preventDefault();
  byId("key-dialog").close();
  setKey(byId("key").value.trim());
  showError("");
  connect();
};
// On a narrow screen, open settings would take half of the conversation's room.
const wide = matchMedia("(min-width: 800px)");
wide.onchange = () => (byId("settings").open = wide.matches);
wide.onchange();
connect();
