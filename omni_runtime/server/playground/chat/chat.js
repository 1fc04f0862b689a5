// A typed message and its reply, over HTTP.

import { streamChat } from "../client.js";
import { report, served, watchServer } from "../connection.js";
import { Attachment } from "../conversation/attachment.js";
import { Question } from "../conversation/question.js";
import { Reply } from "../conversation/reply.js";
import { addTurn, removeTurns, scrollToEnd, turns } from "../conversation/turns.js";
import { duration, listed, showError } from "../dom.js";
import { Player } from "../sound/player.js";
import { restoreDraft } from "./editor.js";
import { chatRequest, crowdedOut, megabytes, ownHeard, traceToFile } from "./request.js";

const CUTS = {
  repetition: "Cut off, as it kept repeating itself",
  incomplete_speech: "The speech was cut off",
};

/** Resolves once the reply has been spoken, or `signal` has stopped it. */
export async function answer(draft, settings, signal, setActivity) {
  const question = addTurn(new Question({ ...draft, isPending: true }));
  const reply = addTurn(new Reply());
  const player = new Player();
  const take = reader(reply, player);
  const stopped = new Promise((resolve) => signal.addEventListener("abort", resolve));
  scrollToEnd();
  showError("");
  setActivity("Answering…");
  watchServer({ soonAgain: true });

  const crowded = crowdedOut(question, settings.system);
  for (const turn of crowded) {
    const limit = megabytes((3 / 4) * served.max_request_bytes);
    leaveOut(turn, `The whole chat is sent with each message, and its files may have ${limit} in all.`);
  }
  let failure = null;
  try {
    for await (const chunk of chunksFor(question, settings, signal)) {
      question.isPending = false;
      if (chunk.heard) question.update({ heard: ownHeard(question, chunk.heard, settings.hearVideos) });
      take(chunk);
    }
    reply.finish();
    setActivity("Speaking…");
    await Promise.race([player.ended(), stopped]);
  } catch (error) {
    if (!signal.aborted) failure = error;
  }
  player.stop();
  if (question.isPending || (failure && !reply.text)) {
    // Only what the server has taken stays in the chat: a bad file would fail every later turn.
    const [message, culprit] = failure ? traceToFile(failure, question) : [];
    for (const turn of crowded) turn.update({ leftOut: null });
    removeTurns(question, reply);
    restoreDraft({ ...draft, attachments: draft.attachments.filter((each) => each !== culprit) });
    if (failure) report(failure, `${message}${dealWith(culprit, message)}`);
  } else {
    if (failure) report(failure);
    if (failure || signal.aborted) reply.show(failure ? "Failed" : "Stopped");
    reply.finish(player.seconds ? [new Attachment(player.toWav(), "audio", "The spoken reply")] : []);
  }
  setActivity("");
}

async function* chunksFor(question, settings, signal) {
  try {
    yield* streamChat(await chatRequest(settings), signal);
  } catch (error) {
    // A .webm or .mp4 may hold only sound. A browser cannot tell that from a codec that it lacks.
    const [, culprit] = traceToFile(error, question);
    if (culprit?.kind !== "video" || !error.message.includes("no picture track")) throw error;
    culprit.kind = "audio";
    question.update({ attachments: question.attachments });
    yield* chunksFor(question, settings, signal);
  }
}

/** Keeps a refused file from failing the next message. Returns what the user should know of that. */
function dealWith(culprit, message) {
  if (!culprit) {
    const isFull = turns.length && message.includes("context of");
    return isFull ? "\nThe whole chat is sent with each message. New chat makes room." : "";
  }
  const earlier = turns.find((turn) => turn.attachments.includes(culprit));
  if (earlier) leaveOut(earlier, "The server refused it.");
  else culprit.discard();
  return `\nIt was taken out of ${earlier ? "the chat" : "your message"}, which you can send again.`;
}

function leaveOut(question, reason) {
  const names = listed(question.attachments.map(({ name }) => name));
  question.update({ leftOut: `The model no longer gets ${names}. ${reason}` });
}

/** A function that puts each chunk into the reply. */
function reader(reply, player) {
  const began = performance.now();
  const timeOnce = (name) => reply.has(name) || reply.show(name, duration(performance.now() - began));
  return (chunk) => {
    const { delta, finish_reason: finishReason, stop_reason: stopReason } = chunk.choices?.[0] ?? {};
    // A server in vLLM-Omni's style sends the speech as `content`.
    const isSpeech = chunk.modality === "audio" && !delta?.audio;
    const speech = isSpeech ? delta?.content : delta?.audio?.data;
    const text = isSpeech ? "" : delta?.content || delta?.audio?.transcript;
    if (delta?.reasoning_content) reply.addReasoning(delta.reasoning_content);
    if (text) {
      reply.setText(reply.text + text);
      timeOnce("First text");
    }
    if (speech) {
      player.add(speech);
      timeOnce("First audio");
      reply.show("Speech", `${player.seconds.toFixed(1)} s`);
      if (player.gaps) reply.show("Gaps", player.gaps);
    }
    if (chunk.usage) reply.show("Tokens", chunk.usage.completion_tokens);
    if (finishReason === "length") reply.show(CUTS[stopReason] ?? "Cut off at the token limit");
  };
}
