// Text from the user or the server enters the page through textContent only, never as markup.

export const byId = (id) => document.getElementById(id);

export const fromTemplate = (id) => byId(id).content.firstElementChild.cloneNode(true);

export const element = (tag, properties) => Object.assign(document.createElement(tag), properties);

/** One that `isOutage` is taken down once the server answers again. */
export function showError(message, isOutage = false) {
  byId("error").textContent = message;
  byId("error").classList.toggle("outage", isOutage);
}

/** Leaves equal text alone, so that a screen reader does not repeat it. */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

export const listed = (words) => new Intl.ListFormat("en").format(words);

export const duration = (ms) => (ms < 1000 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(2)} s`);

/** Counts minutes and seconds in `node`, until the returned function is called. */
export function runClock(node) {
  const began = performance.now();
  const show = () => {
    const seconds = Math.round((performance.now() - began) / 1000);
    node.textContent = `${Math.floor(seconds / 60)}:${String(seconds % 60).padStart(2, "0")}`;
  };
  show();
  const timer = setInterval(show, 1000);
  return () => clearInterval(timer);
}
