// One reply on the page: its text, its speech and its figures.

import { element, fromTemplate } from "./dom.js";
import { Player } from "./player.js";

const CUTS = {
  repetition: "Cut off, as it kept repeating itself",
  incomplete_speech: "The speech was cut off",
};

const duration = (ms) => (ms < 1000 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(2)} s`);

export class Reply {
  view = fromTemplate("reply-template");
  text = "";
  player;
  #began = performance.now();
  #figures = new Map();

  constructor(spoken) {
    this.player = spoken ? new Player() : null;
  }

  add(chunk) {
    const { delta, finish_reason: finishReason, stop_reason: stopReason } = chunk.choices?.[0] ?? {};
    // A server in vLLM-Omni's style sends the speech as `content`.
    const isSpeech = chunk.modality === "audio" && !delta?.audio;
    const speech = isSpeech ? delta?.content : delta?.audio?.data;
    const text = isSpeech ? "" : delta?.content || delta?.audio?.transcript;
    if (text) {
      this.text += text;
      this.view.querySelector(".text").textContent = this.text.trimStart();
      this.#timeOnce("First text");
    }
    if (speech) {
      this.player.add(speech);
      this.#timeOnce("First audio");
      this.show("Speech", `${this.player.seconds.toFixed(1)} s`);
      if (this.player.gaps) this.show("Gaps", this.player.gaps);
    }
    if (chunk.usage) this.show("Tokens", chunk.usage.completion_tokens);
    if (finishReason === "length") this.show(CUTS[stopReason] ?? "Cut off at the token limit");
  }

  #timeOnce(name) {
    if (!this.#figures.has(name)) this.show(name, duration(performance.now() - this.#began));
  }

  show(name, value = "") {
    if (!this.#figures.has(name)) {
      const item = element("li", { textContent: `${name} ` });
      item.dataset.name = name;
      this.#figures.set(name, item.appendChild(element("b")));
      this.view.querySelector(".figures").append(item);
    }
    this.#figures.get(name).textContent = value;
  }

  /** Leaves the speech in a player of the browser's, to hear again or to save. */
  finish() {
    this.view.ariaBusy = "false";
    if (!this.player?.seconds) return;
    const src = URL.createObjectURL(this.player.toWav());
    this.view.append(element("audio", { src, controls: true, ariaLabel: "The spoken reply" }));
  }
}
