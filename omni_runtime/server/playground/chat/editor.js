// The message being written, with its files: chosen, dropped, pasted or recorded.

import { served } from "../connection.js";
import { Attachment } from "../conversation/attachment.js";
import { byId, fromTemplate, showError } from "../dom.js";
import { megabytes } from "./request.js";

// For the formats to which some systems give no MIME type.
const ENDINGS = {
  image: /\.(heic|heif|avif|tiff?)$/i,
  audio: /\.(flac|opus|m4a|aiff?|amr)$/i,
  video: /\.(mkv|mov|avi)$/i,
  file: /\.pdf$/i,
};

const input = byId("prompt");
let pending = [];

function kindOf(file) {
  if (file.type === "application/pdf") return "file";
  const kinds = Object.keys(ENDINGS);
  return (
    kinds.find((kind) => file.type.startsWith(`${kind}/`)) ??
    kinds.find((kind) => ENDINGS[kind].test(file.name))
  );
}

function objectionTo(file) {
  if (!kindOf(file)) return `${file.name} is not a picture, a sound clip, a video or a PDF.`;
  if (!file.size) return `${file.name} is empty.`;
  const limit = (3 / 4) * (served?.max_request_bytes ?? Infinity); // Base64 adds a third.
  const others = pending.reduce((sum, each) => sum + each.file.size, 0);
  if (others + file.size <= limit) return null;
  const beside = file.size > limit ? "" : `, beside the ${megabytes(others)} that are attached`;
  const rule = `The files of a message may have ${megabytes(limit)} in all.`;
  return `${file.name} is too large: it has ${megabytes(file.size)}${beside}. ${rule}`;
}

export function attach(files) {
  const objections = [];
  for (const file of files) {
    const objection = objectionTo(file);
    if (objection) objections.push(objection);
    else pending.push(new Attachment(file, kindOf(file)));
  }
  showError(objections.join("\n"));
  render();
}

export const readDraft = () => ({ text: input.value.trim(), attachments: pending });

export const hasDraft = () => Boolean(input.value.trim() || pending.length);

export function takeDraft() {
  const draft = readDraft();
  input.value = "";
  pending = [];
  render();
  return draft;
}

/** Puts a message back, ahead of what has been written since. */
export function restoreDraft({ text, attachments }) {
  input.value = [text, input.value].filter(Boolean).join("\n");
  pending = [...attachments, ...pending];
  render();
}

function render() {
  const items = pending.map((attachment) => {
    const item = fromTemplate("attachment-template");
    const remove = item.querySelector("button");
    remove.ariaLabel = `Remove ${attachment.name}`;
    remove.onclick = () => {
      attachment.discard();
      pending = pending.filter((other) => other !== attachment);
      render();
      input.focus();
    };
    item.prepend(attachment.preview());
    return item;
  });
  byId("attachments").replaceChildren(...items);
}

byId("attach").onclick = () => byId("files").click();
byId("files").onchange = ({ target }) => {
  attach(target.files);
  target.value = ""; // Or the same file could not be chosen twice.
};

document.addEventListener("paste", (event) => {
  const { files, types } = event.clipboardData;
  // An office program puts a picture of the copied text beside the text.
  if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
  event.preventDefault();
  attach(files);
});
document.addEventListener("dragover", (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  document.body.classList.add("dropping");
});
document.addEventListener("dragleave", () => document.body.classList.remove("dropping"));
document.addEventListener("drop", (event) => {
  document.body.classList.remove("dropping");
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  attach(event.dataTransfer.files);
});
