// One turn of the user's, typed or spoken.

import { element, fromTemplate } from "../dom.js";
import { Attachment } from "./attachment.js";

export class Question {
  role = "user";
  view = fromTemplate("user-template");
  text = "";
  attachments = [];
  /** The words of its clips and sound tracks. */
  heard = [];
  /** Why its files no longer go to the model, once that is so. */
  leftOut = null;
  /** Until the server has taken it. */
  isPending = false;

  constructor(fields = {}) {
    this.update({ text: "", ...fields });
  }

  static async restore({ attachments: saved, ...fields }) {
    const attachments = await Attachment.restoreAll(saved);
    if (attachments.length < saved.length) fields.leftOut = "The browser did not keep this message's files.";
    return new Question({ ...fields, attachments });
  }

  toJSON() {
    const { role, text, attachments, heard, leftOut, isPending } = this;
    return { role, text, attachments, heard, leftOut, isPending };
  }

  update(fields) {
    Object.assign(this, fields);
    const part = (selector) => this.view.querySelector(selector);
    if (fields.attachments) part(".media").replaceChildren(...this.attachments.map((each) => each.preview()));
    if (fields.heard) part(".heard").replaceChildren(...this.heard.map(quotation));
    part(".text").textContent = this.text;
    part(".left-out").textContent = this.leftOut;
    part(".media").classList.toggle("faded", this.leftOut !== null);
  }

  get sentAttachments() {
    return this.leftOut === null ? this.attachments : [];
  }

  /** Its text, led by what was heard in files that do not go with it. */
  words(withoutFiles = this.leftOut !== null) {
    return [...(withoutFiles ? this.heard : []), this.text].map((text) => text.trim()).filter(Boolean).join("\n");
  }

  discard() {
    for (const attachment of this.attachments) attachment.discard();
  }
}

function quotation(words) {
  const textContent = words.trim() ? `“${words.trim()}”` : "No words were heard.";
  return element("li", { textContent, dir: "auto" });
}
