// One reply on the page: its text, its speech and its figures.

import { element, fromTemplate } from "../dom.js";
import { Attachment } from "./attachment.js";

export class Reply {
  role = "assistant";
  view = fromTemplate("reply-template");
  text = "";
  reasoning = "";
  /** The speech as a file, to hear again or to save. */
  attachments = [];
  #figures = new Map();

  static async restore({ text, reasoning, figures, attachments, isBusy }) {
    const reply = new Reply();
    reply.setText(text);
    reply.addReasoning(reasoning);
    for (const [name, value] of figures) reply.show(name, value);
    if (isBusy) reply.show("Stopped");
    reply.finish(await Attachment.restoreAll(attachments));
    return reply;
  }

  toJSON() {
    const { role, text, reasoning, attachments } = this;
    const figures = [...this.#figures].map(([name, node]) => [name, node.textContent]);
    return { role, text, reasoning, attachments, figures, isBusy: this.view.ariaBusy === "true" };
  }

  setText(text) {
    this.text = text;
    this.view.querySelector(".text").textContent = text.trimStart();
  }

  addReasoning(text) {
    this.reasoning += text;
    const fold = this.view.querySelector(".reasoning");
    fold.hidden = !this.reasoning.trim();
    fold.querySelector("p").textContent = this.reasoning.trim();
  }

  words() {
    return this.text.trim();
  }

  has(name) {
    return this.#figures.has(name);
  }

  show(name, value = "") {
    if (!this.has(name)) {
      const item = element("li", { textContent: `${name} ` });
      item.dataset.name = name;
      this.#figures.set(name, item.appendChild(element("b")));
      this.view.querySelector(".figures").append(item);
    }
    this.#figures.get(name).textContent = value;
  }

  finish(attachments = []) {
    this.view.ariaBusy = "false";
    this.attachments.push(...attachments);
    this.view.append(...attachments.map((each) => each.preview()));
  }

  discard() {
    for (const attachment of this.attachments) attachment.discard();
  }
}
