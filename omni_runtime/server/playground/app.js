// Joins the page's parts: what its main buttons do, and that only one thing sounds at a time.

import { call, hangUp, isCalling, startCall, tell } from "./call/panel.js";
import { answer } from "./chat/chat.js";
import { hasDraft, readDraft, restoreDraft, takeDraft } from "./chat/editor.js";
import { finishRecording } from "./chat/recorder.js";
import { watchServer } from "./connection.js";
import { Attachment } from "./conversation/attachment.js";
import { clearTurns, removeTurns, restoreTurns, turns } from "./conversation/turns.js";
import { byId, showError } from "./dom.js";
import { readSettings } from "./settings.js";
import { allowSound } from "./sound/player.js";
import { forgetStrayFiles, keep, recall } from "./storage.js";

const input = byId("prompt");

/** The typed turn that is streaming or being spoken: `{ aborter, done }`. */
let answering = null;
let activity = "";

const replays = () => [...document.querySelectorAll("main [controls]")].filter((media) => !media.paused);

function setActivity(text = activity) {
  activity = text;
  const shown = activity || (replays().length ? "Playing…" : "");
  byId("activity").textContent = shown;
  if (!shown && document.activeElement === byId("stop")) input.focus();
  byId("stop").disabled = !shown;
}

/** Silences all but `spared`. Resolves once the last reply has its place in the conversation. */
async function stop(spared) {
  for (const media of replays()) if (media !== spared) media.pause();
  call?.interrupt();
  answering?.aborter.abort();
  await answering?.done;
}

async function send() {
  const settings = readSettings();
  if (!settings) return;
  allowSound();
  await Promise.all([restored, finishRecording()]);
  if (!hasDraft()) return;
  // A message that the server has not yet taken comes back to the editor, and goes with this one.
  await stop();
  if (isCalling()) return sayInCall();
  await hangUp(); // A call may still be learning which of its last words were heard.
  if (!hasDraft()) return;
  tell("");
  const aborter = new AbortController();
  answering = { aborter, done: answer(takeDraft(), settings, aborter.signal, setActivity) };
}

async function sayInCall() {
  if (!call) return; // It is still being dialled, and the message stays in the editor.
  showError("");
  const draft = takeDraft();
  if (!(await call.say(draft))) restoreDraft(draft);
}

async function dial() {
  const settings = readSettings();
  if (!settings) return;
  allowSound();
  await Promise.all([restored, finishRecording(), stop()]);
  startCall(settings);
}

async function newChat() {
  await Promise.all([restored, hangUp(), stop()]);
  tell("");
  clearTurns();
  setActivity();
  showError("");
  input.focus();
}

async function restore() {
  const saved = recall("chat");
  if (saved) {
    restoreDraft({ ...saved.draft, attachments: await Attachment.restoreAll(saved.draft.attachments) });
    await restoreTurns(saved.turns);
  }
  const unsent = turns.findIndex((turn) => turn.isPending);
  if (unsent >= 0) {
    restoreDraft(turns[unsent]);
    removeTurns(...turns.slice(unsent));
  }
  const save = () => keep("chat", { turns, draft: readDraft() });
  document.addEventListener("visibilitychange", save);
  window.addEventListener("pagehide", save);
  forgetStrayFiles();
}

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
// The events of media do not bubble, so they are caught on their way down.
document.addEventListener("play", ({ target }) => target.controls && stop(target), true);
for (const type of ["play", "pause"]) document.addEventListener(type, () => setActivity(), true);
// Or the two recorders would record the reply.
for (const id of ["stop", "microphone", "camera"]) byId(id).addEventListener("click", () => stop());
byId("call").onclick = dial;
byId("new-chat").onclick = newChat;

const restored = restore();
watchServer();
