// The server's sound: 16-bit mono samples at 24 kHz.

export const RATE = 24000;

export function fromBase64(base64) {
  // A plain loop: `Uint8Array.from` with a function is slow enough to hold up the text.
  const characters = atob(base64);
  const bytes = new Uint8Array(characters.length);
  for (let i = 0; i < bytes.length; i++) bytes[i] = characters.charCodeAt(i);
  return new Int16Array(bytes.buffer);
}

/** For a short piece: each byte is an argument of a call. */
export const toBase64 = (samples) => btoa(String.fromCharCode(...new Uint8Array(samples.buffer)));

export function toWav(pieces) {
  const bytes = pieces.reduce((sum, piece) => sum + piece.byteLength, 0);
  const u16 = (...values) => new Uint16Array(values);
  const u32 = (...values) => new Uint32Array(values);
  const format = [u32(16), u16(1, 1), u32(RATE, 2 * RATE), u16(2, 16)]; // PCM, mono, 16 bits
  const header = ["RIFF", u32(36 + bytes), "WAVEfmt ", ...format, "data", u32(bytes)];
  return new Blob([...header, ...pieces], { type: "audio/wav" });
}
