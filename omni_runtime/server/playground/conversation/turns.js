// The conversation, which the typed chat and the call share.

import { byId } from "../dom.js";
import { Question } from "./question.js";
import { Reply } from "./reply.js";

const NEAR_END_PX = 80;

const log = byId("log");
const scroller = byId("scroller");

/** Each `Question` and `Reply`, in order. */
export let turns = [];
let follows = true;

export function addTurn(turn) {
  turns.push(turn);
  log.append(turn.view);
  return turn;
}

export function removeTurns(...unwanted) {
  turns = turns.filter((turn) => !unwanted.includes(turn));
  for (const turn of unwanted) turn.view.remove();
}

export function clearTurns() {
  for (const turn of turns) turn.discard();
  removeTurns(...turns);
}

export async function restoreTurns(saved) {
  const restored = saved.map((turn) => (turn.role === "user" ? Question : Reply).restore(turn));
  for (const turn of await Promise.all(restored)) addTurn(turn);
}

export function scrollToEnd() {
  follows = true;
  scroller.scrollTop = scroller.scrollHeight;
}

// The view follows a growing reply until the reader scrolls up.
let lastTop = 0;
scroller.onscroll = () => {
  const nearEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_END_PX;
  follows = nearEnd || (follows && scroller.scrollTop >= lastTop);
  lastTop = scroller.scrollTop;
};
const sizes = new ResizeObserver(() => follows && scrollToEnd());
sizes.observe(log);
sizes.observe(scroller);
