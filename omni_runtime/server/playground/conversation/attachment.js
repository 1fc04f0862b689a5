// A file in the editor or in a turn.

import { element } from "../dom.js";
import { forgetFile, keepFile, recallFile } from "../storage.js";

export class Attachment {
  /** `kind` is the server's word: "image", "audio", "video", or "file" for a PDF. */
  constructor(file, kind, name = file.name, id = keepFile(file)) {
    Object.assign(this, { file, kind, name, id, url: URL.createObjectURL(file) });
  }

  /** Leaves out those that the browser no longer has. */
  static async restoreAll(saved) {
    const files = await Promise.all(saved.map(({ id }) => recallFile(id)));
    return saved.flatMap(({ kind, name, id }, i) => (files[i] ? new Attachment(files[i], kind, name, id) : []));
  }

  toJSON() {
    return { kind: this.kind, name: this.name, id: this.id };
  }

  /** What it adds to a request: its bytes in base64, and the JSON around them. */
  get sentBytes() {
    return 4 * Math.ceil(this.file.size / 3) + 3 * this.name.length + 150;
  }

  preview() {
    const { kind, name, url: src } = this;
    if (kind === "image") return element("img", { src, alt: name });
    if (kind === "file") return element("span", { className: "document", textContent: name });
    return element(kind, { src, controls: true, playsInline: true, ariaLabel: name });
  }

  /** As a part of a chat message. */
  async toPart() {
    const { kind, name, file } = this;
    if (kind === "file") {
      return { type: kind, file: { filename: name, file_data: await dataUrl(file, name, "application/pdf") } };
    }
    // The server reads media by content, and a type's list of codecs has commas that break the URL.
    return { type: `${kind}_url`, [`${kind}_url`]: { url: await dataUrl(file, name, "application/octet-stream") } };
  }

  discard() {
    URL.revokeObjectURL(this.url);
    forgetFile(this.id);
  }
}

export function dataUrl(file, name, type = file.type) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(Object.assign(new Error(`${name}: it cannot be read`), { file }));
    reader.readAsDataURL(new Blob([file], { type }));
  });
}
