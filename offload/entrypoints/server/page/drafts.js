// Text that is not sent yet: in the message box, or in a turn that is being edited. Tabs share it.

import { render } from "./render.js";
import { Storage } from "./storage.js";

const storage = new Storage("localStorage", "draft");
export const unsavedDrafts = new Map(); // those for which the storage had no room

/** `place` is empty for the message box. */
const nameOf = (chat, place) => `${chat.id}/${place}`;

export function getDraft(chat, place = "") {
  const name = nameOf(chat, place);
  return unsavedDrafts.has(name) ? unsavedDrafts.get(name) : storage.read(name);
}

/** Keep the text, or forget the draft if it is null. */
export function setDraft(chat, place, text) {
  unsavedDrafts.set(nameOf(chat, place), text);
  saveDrafts();
}

export function saveDrafts() {
  for (const [name, text] of unsavedDrafts) if (storage.write(name, text)) unsavedDrafts.delete(name);
}

/** Return all of the chat's drafts, as pairs of place and text. */
export function draftsOf(chat) {
  const start = nameOf(chat, "");
  const names = [...storage.names(), ...unsavedDrafts.keys()].filter((name) => name.startsWith(start));
  return names.map((name) => name.slice(start.length)).map((place) => [place, getDraft(chat, place)]);
}

storage.watch(render);
