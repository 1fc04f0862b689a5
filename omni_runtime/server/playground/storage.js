// What outlasts a reload. Where storage is blocked or full, the page works on without it.
//
// Values are in the tab's own storage. Files do not fit there, so they are in a database that all
// tabs share, and that outlives them: each visit clears out the old files of other tabs.

const PREFIX = "omni-runtime-";
const STRAY_FILE_MS = 24 * 3600 * 1000;

export function keep(name, value) {
  try {
    sessionStorage.setItem(PREFIX + name, JSON.stringify(value));
  } catch {}
}

export function recall(name) {
  try {
    return JSON.parse(sessionStorage.getItem(PREFIX + name));
  } catch {
    return null;
  }
}

const outcome = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

let database;

async function withFiles(ask) {
  try {
    database ??= outcome(
      Object.assign(indexedDB.open(`${PREFIX}playground`), {
        onupgradeneeded: ({ target }) => target.result.createObjectStore("files"),
      }),
    );
    return await outcome(ask((await database).transaction("files", "readwrite").objectStore("files")));
  } catch {}
}

const recalled = new Set();

/** Returns its id, which begins with the time. */
export function keepFile(blob) {
  const id = `${Date.now()}-${Math.random().toString(36).slice(2)}`;
  withFiles((files) => files.put(blob, id));
  return id;
}

export function recallFile(id) {
  recalled.add(id);
  return withFiles((files) => files.get(id));
}

export const forgetFile = (id) => withFiles((files) => files.delete(id));

export async function forgetStrayFiles() {
  for (const id of (await withFiles((files) => files.getAllKeys())) ?? []) {
    if (!recalled.has(id) && Date.now() - parseInt(id) > STRAY_FILE_MS) forgetFile(id);
  }
}
