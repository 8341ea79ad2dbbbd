// All chats, and which is open. Each has its own entry in the storage, so tabs collide only within one chat,
// and then both versions are kept.

import { newChat, newId, parseChat, titleOf } from "./chat.js";
import { draftsOf, getDraft, saveDrafts, setDraft, unsavedDrafts } from "./drafts.js";
import { counted } from "./format.js";
import { notify, notifyUntilDismissed, withdraw } from "./notices.js";
import { addView, render } from "./render.js";
import { downloadJson } from "./share.js";
import { Storage } from "./storage.js";
import { forgetUndo, offerUndo } from "./undo.js";

const storage = new Storage("localStorage", "chat");
const chats = new Map(); // by id
const storedTexts = new Map(); // by id, as this tab last read or wrote them
const damagedTexts = new Map(); // by id. They stay in the storage until the user discards them.
const unsaved = new Set();

/** The chats into which this tab is writing a reply. Another tab's changes do not replace them. */
export const heldChats = new Set();
export let current;

export const allChats = () => [...chats.values()].sort((one, other) => other.updated - one.updated);
export const chatTitle = (chat) => titleOf(chat, getDraft(chat));

export function isBlank(chat) {
  const hasSettings = chat.name || chat.system || chat.think || chat.temperature !== null;
  return !chat.turns.length && !hasSettings && !getDraft(chat);
}

export function save(chat) {
  unsaved.add(chat);
  saveAll();
}

function saveAll() {
  saveDrafts();
  for (const chat of unsaved) {
    const stored = storage.read(chat.id);
    if (stored !== null && stored !== storedTexts.get(chat.id)) becomeCopy(chat);
    const text = isBlank(chat) ? null : JSON.stringify(chat);
    if (text === null) chats.delete(chat.id);
    else chats.set(chat.id, chat);
    if (storage.write(chat.id, text)) {
      storedTexts.set(chat.id, text);
      unsaved.delete(chat);
    }
  }
}

/** Move this tab's version of a chat to a new id, and leave the old id to the version in the storage. */
function becomeCopy(chat) {
  const oldId = chat.id;
  const drafts = draftsOf(chat);
  Object.assign(chat, { id: newId(), name: `${chatTitle(chat)} (copy)` });
  for (const [place, text] of drafts) setDraft(chat, place, text);
  chats.delete(oldId);
  storedTexts.delete(oldId);
  load(oldId);
  notifyUntilDismissed("copy-made", `Another tab changed the same chat, so this tab's is now “${chat.name}”.`);
}

export function remove(chat, message = `Deleted “${chatTitle(chat)}”.`) {
  const drafts = draftsOf(chat);
  for (const [place] of drafts) setDraft(chat, place, null);
  storage.write(chat.id, null);
  storedTexts.delete(chat.id);
  chats.delete(chat.id);
  unsaved.delete(chat);
  saveAll(); // There may be room now.
  if (chat === current) current = newChat();
  offerUndo(message, null, () => {
    for (const [place, text] of drafts) setDraft(chat, place, text);
    save(chat);
    open(chat);
  });
}

/** Take over what the storage has under this id. */
function load(id) {
  const text = storage.read(id);
  const known = chats.get(id) ?? (current?.id === id ? current : undefined);
  if (text === (storedTexts.get(id) ?? null) || heldChats.has(known) || unsaved.has(known)) return;
  const chat = text === null ? null : parseChat(text, id);
  damagedTexts.delete(id);
  if (chat) {
    forgetUndo(known);
    chats.set(id, Object.assign(known ?? {}, chat));
    storedTexts.set(id, text);
  } else if (text !== null) {
    damagedTexts.set(id, text);
  } else if (known === current && known.turns.length) {
    remove(known, `Another tab deleted “${chatTitle(known)}”.`);
  } else {
    chats.delete(id);
    storedTexts.delete(id);
  }
}

function loadAll() {
  for (const id of new Set([...storage.names(), ...chats.keys()])) load(id);
}

export function open(chat) {
  if (chat !== current) history.pushState(null, "", `#${chat.id}`);
  current = chat;
  render();
}

export function openNew() {
  open(isBlank(current) ? current : newChat());
}

function openFromAddress() {
  const id = location.hash.slice(1);
  current = id ? (chats.get(id) ?? newChat()) : (allChats()[0] ?? newChat());
}

const hasUnsaved = () => unsaved.size > 0 || unsavedDrafts.size > 0;

function downloadUnsaved() {
  downloadJson("unsaved chats", { chats: [...unsaved], drafts: Object.fromEntries(unsavedDrafts) });
}

function discardDamaged() {
  const discarded = [...damagedTexts];
  for (const [id] of discarded) storage.write(id, null);
  damagedTexts.clear();
  offerUndo("Discarded what could not be read.", null, () => {
    for (const [id, text] of discarded) {
      storage.write(id, text);
      damagedTexts.set(id, text);
    }
  });
  render();
}

addView(() => {
  if (location.hash !== `#${current.id}`) history.replaceState(null, "", `#${current.id}`);
  if (hasUnsaved()) {
    const problem = "The browser's storage is full or switched off, so your latest changes are not saved.";
    notify("unsaved", `${problem} Delete old chats, or download the changes.`, { Download: downloadUnsaved });
  } else {
    withdraw("unsaved");
  }
  if (damagedTexts.size) {
    notify("damaged", `${counted(damagedTexts.size, "saved chat")} cannot be read.`, {
      Download: () => downloadJson("damaged chats", Object.fromEntries(damagedTexts)),
      Discard: discardDamaged,
    });
  } else {
    withdraw("damaged");
  }
});

storage.watch((id) => {
  load(id);
  if (storage.read(id) === null) {
    damagedTexts.delete(id);
    saveAll(); // The other tab may have made room.
  }
  render();
});
addEventListener("popstate", () => {
  openFromAddress();
  render();
});
addEventListener("pageshow", ({ persisted }) => {
  if (!persisted) return;
  loadAll(); // A page that comes back from the browser's history has missed the other tabs' changes.
  render();
});
addEventListener("beforeunload", (event) => {
  if (hasUnsaved()) event.preventDefault();
});

loadAll();
openFromAddress();
