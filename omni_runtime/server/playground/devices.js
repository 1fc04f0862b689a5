// The microphone and the camera. Each is held only while it is in use.

import { showError } from "./dom.js";

const REASONS = {
  NotAllowedError: "access to it was denied. Allow it in the browser's settings for this site",
  NotFoundError: "none was found",
  NotReadableError: "another program may be using it",
};
const INSECURE =
  "browsers allow it only on localhost or over HTTPS. Start the server with --ssl-certfile and --ssl-keyfile";

/** The first of `choices` that can be had, or null once the reason has been shown. */
export async function openDevice(device, ...choices) {
  showError("");
  let reason = INSECURE;
  for (const constraints of navigator.mediaDevices ? choices : []) {
    try {
      return await navigator.mediaDevices.getUserMedia(constraints);
    } catch (error) {
      reason = REASONS[error.name] ?? (error.message || error.name);
    }
  }
  showError(`The ${device} cannot be used: ${reason}.`);
  return null;
}

export function release(stream) {
  for (const track of stream?.getTracks() ?? []) track.stop();
}

/** A video's current frame or an image, as a JPEG file with no side over `longest`. */
export async function snapshot(source, name, longest = Infinity) {
  const [width, height] = [source.videoWidth ?? source.width, source.videoHeight ?? source.height];
  const scale = Math.min(1, longest / Math.max(width, height));
  const canvas = new OffscreenCanvas(Math.ceil(width * scale), Math.ceil(height * scale));
  const pen = canvas.getContext("2d");
  pen.fillStyle = "white"; // What is transparent would turn black.
  pen.fillRect(0, 0, canvas.width, canvas.height);
  pen.drawImage(source, 0, 0, canvas.width, canvas.height);
  const blob = await canvas.convertToBlob({ type: "image/jpeg", quality: 0.92 });
  return new File([blob], name, { type: blob.type });
}
