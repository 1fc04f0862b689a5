// The microphone and the camera. Each is held only while it is in use.

import { attach } from "./attachments.js";
import { byId, showError } from "./dom.js";

const microphone = byId("microphone");
const dialog = byId("camera-dialog");
const viewfinder = byId("viewfinder");
const film = byId("film");

let sound = null;
let video = null;

/** The first of `choices` that can be had, or null once the reason has been shown. */
async function open(device, ...choices) {
  showError("");
  let reason = "browsers allow it only on localhost or over HTTPS";
  for (const constraints of navigator.mediaDevices ? choices : []) {
    try {
      return await navigator.mediaDevices.getUserMedia(constraints);
    } catch (error) {
      reason = error.message || error.name;
    }
  }
  showError(`The ${device} cannot be used: ${reason}`);
  return null;
}

function release(stream) {
  for (const track of stream.getTracks()) track.stop();
}

/** `file` resolves after `stop`, or when the device goes away. */
function record(stream, kind) {
  const recorder = new MediaRecorder(stream);
  const pieces = [];
  recorder.ondataavailable = ({ data }) => pieces.push(data);
  const file = new Promise((resolve) => {
    recorder.onstop = () => resolve(new File(pieces, `Recorded ${kind}`, { type: `${kind}/*` }));
  });
  recorder.start();
  return { file, stop: () => recorder.stop() };
}

function keep(file) {
  if (file.size) attach([file]);
  else showError("The recording was too short.");
}

/** Ends a sound recording, if there is one, and resolves once it is attached. */
export async function finishRecording() {
  sound?.stop();
  await sound?.attached;
}

async function recordSound() {
  const stream = await open("microphone", { audio: true });
  if (!stream) return;
  if (sound) return release(stream); // A second click came while the browser was asking.
  const { file, stop } = record(stream, "audio");
  microphone.ariaPressed = "true";
  const attached = file.then((recorded) => {
    release(stream);
    sound = null;
    microphone.ariaPressed = "false";
    keep(recorded);
  });
  sound = { stop, attached };
}

microphone.onclick = () => (sound ? finishRecording() : recordSound());

byId("camera").onclick = async () => {
  const picture = { video: { facingMode: "environment" } };
  const stream = await open("camera", { ...picture, audio: true }, picture);
  if (!stream) return;
  if (dialog.open) return release(stream);
  viewfinder.srcObject = stream;
  dialog.showModal();
};

byId("photo").onclick = async () => {
  if (!viewfinder.videoWidth) return; // No frame has come yet.
  const canvas = new OffscreenCanvas(viewfinder.videoWidth, viewfinder.videoHeight);
  canvas.getContext("2d").drawImage(viewfinder, 0, 0);
  dialog.close();
  const photo = await canvas.convertToBlob({ type: "image/jpeg", quality: 0.92 });
  attach([new File([photo], "Photo", { type: photo.type })]);
};

film.onclick = async () => {
  if (video) return video.stop();
  const stream = viewfinder.srcObject;
  const recording = (video = record(stream, "video"));
  film.ariaPressed = "true";
  film.textContent = "Finish video";
  const file = await recording.file;
  if (video !== recording) return; // Cancelled.
  dialog.close();
  keep(file);
};

byId("camera-close").onclick = () => dialog.close();

dialog.onclose = () => {
  video = null;
  release(viewfinder.srcObject);
  viewfinder.srcObject = null;
  film.ariaPressed = "false";
  film.textContent = "Record video";
};
