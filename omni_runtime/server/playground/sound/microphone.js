// Listens to a stream, and shows its level.

import { RATE } from "./pcm.js";

const PIECES_A_READING = 4;
const QUIETEST_DB = -60;

/** Gives `onPiece` each 20 ms of sound, from when it is `ready` until `close`. */
export function listen(stream, meter, onPiece = () => {}) {
  const context = new AudioContext({ latencyHint: "interactive" });
  let isOpen = true;
  let count = 0;
  let peak = 0;
  function take({ data: samples }) {
    if (!isOpen) return;
    onPiece(samples);
    for (const sample of samples) peak = Math.max(peak, Math.abs(sample));
    if (++count % PIECES_A_READING) return;
    meter.value = Math.max(0, 1 - (20 * Math.log10(peak / 32768)) / QUIETEST_DB);
    peak = 0;
  }
  const ready = context.audioWorklet.addModule(new URL("capture.js", import.meta.url)).then(() => {
    if (!isOpen) return;
    const capture = new AudioWorkletNode(context, "capture", {
      numberOfOutputs: 0,
      channelCount: 1,
      channelCountMode: "explicit",
      processorOptions: { rate: RATE },
    });
    capture.port.onmessage = take;
    context.createMediaStreamSource(stream).connect(capture);
  });
  const settled = ready.catch(() => {}); // A recording can do without its meter.
  function close() {
    isOpen = false;
    meter.value = 0;
    settled.then(() => context.close());
  }
  return { ready, close };
}
