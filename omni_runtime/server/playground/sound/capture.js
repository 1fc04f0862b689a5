// On the audio thread: turns the microphone's sound into pieces of 20 ms in the server's format.
//
// It resamples by itself, because Firefox connects a microphone only to a context of the same rate.

const PIECE_S = 0.02;
const CROSSINGS = 16; // Of the low-pass filter's sinc, on each side.
const STEPS = 256; // Entries of its table between two crossings.
const PASSED = 0.9; // The share of the band that it keeps.

const KERNEL = Float32Array.from({ length: CROSSINGS * STEPS + 1 }, (_, index) => {
  const x = (Math.PI * index) / STEPS;
  return index ? (Math.sin(x) / x) * (0.5 + 0.5 * Math.cos(x / CROSSINGS)) : 1;
});

class Capture extends AudioWorkletProcessor {
  #ring = new Float32Array(8192);
  #numRead = 0;
  #numMade = 0;

  constructor({ processorOptions: { rate } }) {
    super();
    this.stride = sampleRate / rate;
    this.cutoff = PASSED * Math.min(1, 1 / this.stride);
    this.reach = CROSSINGS / this.cutoff;
    this.piece = new Int16Array(PIECE_S * rate);
  }

  process([[samples = []]]) {
    for (const sample of samples) this.#ring[this.#numRead++ % this.#ring.length] = sample;
    while (this.#numMade * this.stride + this.reach < this.#numRead) {
      const value = this.#valueAt(this.#numMade * this.stride);
      const index = this.#numMade++ % this.piece.length;
      this.piece[index] = Math.round(32767 * Math.max(-1, Math.min(1, value)));
      if (index === this.piece.length - 1) this.port.postMessage(this.piece);
    }
    return true;
  }

  #valueAt(centre) {
    let sum = 0;
    for (let i = Math.max(0, Math.ceil(centre - this.reach)); i <= centre + this.reach; i++) {
      const weight = KERNEL[Math.round(Math.abs(i - centre) * this.cutoff * STEPS)];
      sum += weight * this.#ring[i % this.#ring.length];
    }
    return sum * this.cutoff;
  }
}

registerProcessor("capture", Capture);
