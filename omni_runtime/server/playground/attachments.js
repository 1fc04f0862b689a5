// The media of the message being written: chosen, dropped, pasted or recorded.

import { byId, element, fromTemplate, showError } from "./dom.js";

// For the formats to which some systems give no MIME type.
const ENDINGS = {
  image: /\.(heic|heif|avif|tiff?)$/i,
  audio: /\.(flac|opus|m4a|aiff?|amr)$/i,
  video: /\.(mkv|mov|avi)$/i,
};

let pending = [];

function kindOf(file) {
  const kinds = Object.keys(ENDINGS);
  return (
    kinds.find((kind) => file.type.startsWith(`${kind}/`)) ??
    kinds.find((kind) => ENDINGS[kind].test(file.name))
  );
}

export function attach(files) {
  showError("");
  for (const file of files) {
    const kind = kindOf(file);
    if (kind) pending.push({ file, kind, url: URL.createObjectURL(file) });
    else showError(`${file.name} is not a picture, a sound clip or a video.`);
  }
  render();
}

export function takeAttachments() {
  const taken = pending;
  pending = [];
  render();
  return taken;
}

export function restoreAttachments(attachments) {
  pending = [...attachments, ...pending];
  render();
}

export function preview({ file, kind, url }) {
  if (kind === "image") return element("img", { src: url, alt: file.name });
  return element(kind, { src: url, controls: true, playsInline: true, ariaLabel: file.name });
}

/** The attachment as a part of a chat message. */
export function toPart({ file, kind }) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve({ type: `${kind}_url`, [`${kind}_url`]: { url: reader.result } });
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    // The server reads media by content, and a type's list of codecs has commas that break the URL.
    reader.readAsDataURL(new Blob([file], { type: "application/octet-stream" }));
  });
}

function render() {
  const items = pending.map((attachment) => {
    const item = fromTemplate("attachment-template");
    const remove = item.querySelector("button");
    remove.ariaLabel = `Remove ${attachment.file.name}`;
    remove.onclick = () => {
      URL.revokeObjectURL(attachment.url);
      pending = pending.filter((other) => other !== attachment);
      render();
      byId("prompt").focus();
    };
    item.prepend(preview(attachment));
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
