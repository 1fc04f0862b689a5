// The conversation as a chat request, and the request's faults traced back to its files.

import { served } from "../connection.js";
import { turns } from "../conversation/turns.js";

const SPARE_BYTES = 1000; // For the request's other fields.
const MESSAGE_BYTES = 100;
// The server numbers the files of each kind through the whole request.
const NUMBERED_FILE = /\b(image|audio|video) (\d+)(: )?|page \d+ of a PDF/;

export const megabytes = (bytes) => `${Number((bytes / 1e6).toPrecision(3))} MB`;

const questions = () => turns.filter((turn) => turn.role === "user");
const sentAttachments = () => questions().flatMap((question) => question.sentAttachments);
const sentBytes = (attachments) => attachments.reduce((sum, each) => sum + each.sentBytes, 0);

/** The earliest turns whose files must stay behind, for the request to be within the server's limit. */
export function crowdedOut(question, system) {
  const texts = JSON.stringify([system, ...turns.map((turn) => turn.words(true))]);
  const fixed = new Blob([texts]).size + MESSAGE_BYTES * turns.length + SPARE_BYTES;
  let excess = fixed + sentBytes(sentAttachments()) - (served?.max_request_bytes ?? Infinity);
  return questions().filter((earlier) => {
    if (excess <= 0 || earlier === question || !earlier.sentAttachments.length) return false;
    excess -= sentBytes(earlier.attachments);
    return true;
  });
}

export async function chatRequest({ system, speak, voice, hearVideos, temperature, maxTokens }) {
  const messages = system ? [{ role: "system", content: system }] : [];
  for (const turn of turns) {
    const content = await Promise.all((turn.sentAttachments ?? []).map((each) => each.toPart()));
    if (turn.words()) content.push({ type: "text", text: turn.words() });
    // A call leaves turns with no words, and most chat templates want the two sides to alternate.
    if (messages.at(-1)?.role === turn.role) messages.at(-1).content.push(...content);
    else if (content.length) messages.push({ role: turn.role, content });
  }
  const hasVideo = sentAttachments().some(({ kind }) => kind === "video");
  return {
    messages,
    temperature,
    max_completion_tokens: maxTokens,
    modalities: speak ? ["text", "audio"] : ["text"],
    ...(speak && { audio: { voice, format: "pcm16" } }),
    ...(hasVideo && { mm_processor_kwargs: { use_audio_in_video: hearVideos } }),
  };
}

/** The error's message with a file's name for its number, and the file if it is to blame. */
export function traceToFile(error, question) {
  const sent = sentAttachments();
  if (error.file) return [error.message, sent.find(({ file }) => file === error.file)];
  if (error.status === 413) {
    const [largest] = question.attachments.toSorted((a, b) => b.file.size - a.file.size);
    const culprit = largest ?? sent[0];
    const size = culprit && `${culprit.name}: the server finds the chat too large with its ${megabytes(culprit.file.size)}`;
    return [size ?? error.message, culprit];
  }
  const [found, kind, index, colon] = (error.status === 400 && NUMBERED_FILE.exec(error.message)) || [];
  const suspects = found ? filesNumbered(kind, Number(index), error.message, question) : [];
  if (!suspects.length) return [error.message];
  const names = suspects.map(({ name }) => name).join(" or ");
  const message = error.message.replace(found, () => (kind ? names : `${names}, ${found}`) + (colon ?? ""));
  return [message, suspects.length === 1 && (colon || !kind) ? suspects[0] : undefined];
}

/** A PDF counts among the images: as one at first, and later as its pages, whose number is not known here. */
function filesNumbered(kind, index, message, question) {
  const isPdf = (each) => each.kind === "file";
  const counted = sentAttachments().filter((each) => each.kind === kind || (kind === "image" && isPdf(each)));
  if (kind && !counted.slice(0, index).some(isPdf)) return counted.slice(index, index + 1);
  const isAboutPdf = message.includes("PDF");
  if (kind && isAboutPdf && counted[index]?.kind === "file") return [counted[index]];
  return question.attachments.filter((each) => each.kind === (isAboutPdf ? "file" : "image"));
}

/** `heard` covers the whole request. Each clip is in it, but of the videos only those with sound. */
export function ownHeard(question, heard, hearVideos) {
  const count = ({ sentAttachments: own }, kind) => own.filter((each) => each.kind === kind).length;
  const most = (turn) => count(turn, "audio") + (hearVideos ? count(turn, "video") : 0);
  const earlier = questions().reduce((sum, turn) => sum + Math.min(turn.heard.length, most(turn)), 0);
  const own = Math.min(Math.max(heard.length - earlier, count(question, "audio")), most(question));
  return heard.slice(heard.length - own);
}
