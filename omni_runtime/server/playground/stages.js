// The cards that show each stage's live state.

import { byId, fromTemplate } from "./dom.js";

const DOWN = ["failed", "restarting"]; // The worse first.

let before = null;

export function clearStages() {
  before = null;
  byId("stages").replaceChildren();
}

/** Takes the answer of GET /status. Returns whether any stage is about to change. */
export function showStages(status) {
  const stages = [status.hearing, ...status.stages].filter(Boolean);
  const now = performance.now() / 1000;
  const items = stages.map((stage, position) => {
    const item = fromTemplate("stage-template");
    const [state, label] = stateOf(stage.replicas);
    item.dataset.state = state;
    item.querySelector("b").textContent = item.title = stage.name;
    item.querySelector(".state").textContent = label;
    for (const [index, replica] of stage.replicas.entries()) {
      const earlier = before?.stages[position]?.replicas[index];
      const share = earlier ? (replica.busy_s - earlier.busy_s) / (now - before.time) : 0;
      item.querySelector("ul").append(replicaRow(replica, share));
    }
    return item;
  });
  before = { stages, time: now };
  byId("stages").replaceChildren(...items);
  return items.some((item) => ["busy", "restarting"].includes(item.dataset.state));
}

function stateOf(replicas) {
  const down = DOWN.find((state) => replicas.some((replica) => replica.state === state));
  if (down) {
    const affected = replicas.filter((replica) => replica.state === down).length;
    return [down, affected < replicas.length ? `${affected} of ${replicas.length} ${down}` : down];
  }
  if (replicas.every(({ state }) => state === "starting")) return ["restarting", "loading"];
  if (replicas.every(({ state }) => state === "idle")) return ["idle", "not loaded"];
  const total = (key) => replicas.reduce((sum, replica) => sum + replica[key], 0);
  const load = ["running", "waiting"].filter(total).map((key) => `${total(key)} ${key}`);
  return load.length ? ["busy", load.join(", ")] : ["idle", "idle"];
}

function replicaRow({ device, state, steps, restarts }, share) {
  const row = fromTemplate("replica-template");
  row.querySelector("meter").value = share || 0;
  const facts = [device, DOWN.includes(state) ? state : count(steps, "step")];
  if (restarts) facts.push(count(restarts, "restart"));
  row.querySelector(".note").textContent = facts.join(" · ");
  return row;
}

const count = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;
