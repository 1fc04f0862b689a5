// Recordings and photos for the message being written.

import { openDevice, release, snapshot } from "../devices.js";
import { byId, runClock, showError } from "../dom.js";
import { listen } from "../sound/microphone.js";
import { attach } from "./editor.js";

const microphone = byId("microphone");
const dialog = byId("camera-dialog");
const viewfinder = byId("viewfinder");
const film = byId("film");

let sound = null;
let video = null;

/** `file` resolves after `stop`, or when the device goes away. `sign` shows the time and the level. */
function record(stream, kind, sign) {
  const recorder = new MediaRecorder(stream);
  const meter = sign.querySelector("meter");
  meter.hidden = !stream.getAudioTracks().length;
  const level = meter.hidden ? null : listen(stream, meter);
  const stopClock = runClock(sign.querySelector("time"));
  sign.hidden = false;
  const pieces = [];
  recorder.ondataavailable = ({ data }) => pieces.push(data);
  const file = new Promise((resolve) => {
    recorder.onstop = () => {
      sign.hidden = true;
      stopClock();
      level?.close();
      resolve(new File(pieces, `Recorded ${kind}`, { type: `${kind}/*` }));
    };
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
  const stream = await openDevice("microphone", { audio: true });
  if (!stream) return;
  if (sound) return release(stream); // A second click came while the browser was asking.
  const { file, stop } = record(stream, "audio", byId("recording"));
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
  const stream = await openDevice("camera", { ...picture, audio: true }, picture);
  if (!stream) return;
  if (dialog.open) return release(stream);
  viewfinder.srcObject = stream;
  dialog.showModal();
};

byId("photo").onclick = async () => {
  if (!viewfinder.videoWidth) return; // No frame has come yet.
  const photo = snapshot(viewfinder, "Photo");
  dialog.close();
  attach([await photo]);
};

film.onclick = async () => {
  if (video) return video.stop();
  const recording = (video = record(viewfinder.srcObject, "video", byId("filming")));
  film.ariaPressed = "true";
  film.textContent = "Finish video";
  const file = await recording.file;
  if (video !== recording) return; // Cancelled.
  dialog.close();
  keep(file);
};

byId("camera-close").onclick = () => dialog.close();

dialog.onclose = () => {
  video?.stop();
  video = null;
  release(viewfinder.srcObject);
  viewfinder.srcObject = null;
  film.ariaPressed = "false";
  film.textContent = "Record video";
};
