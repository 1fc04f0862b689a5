// Plays 16-bit PCM as it arrives, each piece from the very sample at which the last one ends.

const RATE = 24000;
// Sound that is scheduled for "now" is already late, and would be shifted or clipped.
const LEAD_SAMPLES = 0.05 * RATE;

let context;

export class Player {
  /** How often the sound ran out before the next piece came. */
  gaps = 0;
  #pieces = [];
  #sources = new Set();
  #nextSample = 0;
  #ended = Promise.resolve();

  /** Browsers allow sound only if this runs in the handler of a click or a key. */
  constructor() {
    // At any other rate each piece would be resampled alone, and the joins would click.
    context ??= new AudioContext({ sampleRate: RATE });
    context.resume();
  }

  get seconds() {
    return this.#pieces.reduce((sum, piece) => sum + piece.length, 0) / RATE;
  }

  add(base64) {
    // Plain loops: `Uint8Array.from` with a function is slow enough to hold up the text.
    const characters = atob(base64);
    const bytes = new Uint8Array(characters.length);
    for (let i = 0; i < bytes.length; i++) bytes[i] = characters.charCodeAt(i);
    const samples = new Int16Array(bytes.buffer);
    const buffer = context.createBuffer(1, samples.length, RATE);
    const channel = buffer.getChannelData(0);
    for (let i = 0; i < samples.length; i++) channel[i] = samples[i] / 32768;

    const now = Math.ceil(context.currentTime * RATE);
    if (this.#nextSample <= now) {
      if (this.#pieces.length) this.gaps += 1;
      this.#nextSample = now + LEAD_SAMPLES;
    }
    const source = new AudioBufferSourceNode(context, { buffer });
    source.connect(context.destination);
    source.start(this.#nextSample / RATE);
    this.#nextSample += samples.length;
    this.#pieces.push(samples);
    this.#sources.add(source);
    this.#ended = new Promise((resolve) => {
      source.onended = () => resolve(this.#sources.delete(source));
    });
  }

  /** Resolves once all that was added has been played. */
  ended() {
    return this.#ended;
  }

  stop() {
    for (const source of this.#sources) source.stop();
  }

  toWav() {
    const bytes = 2 * Math.round(this.seconds * RATE);
    const u16 = (...values) => new Uint16Array(values);
    const u32 = (...values) => new Uint32Array(values);
    const format = [u32(16), u16(1, 1), u32(RATE, 2 * RATE), u16(2, 16)]; // PCM, mono, 16 bits
    const header = ["RIFF", u32(36 + bytes), "WAVEfmt ", ...format, "data", u32(bytes)];
    return new Blob([...header, ...this.#pieces], { type: "audio/wav" });
  }
}
