// What a chat is, and how its turns change. Nothing here touches the document or the storage.
//
// A turn is a message and its reply. Retrying or editing one keeps the old turn, and all that followed it, as
// another version: a list of turns in the new turn's `earlier` or `later`.

const FORMAT = 1;
const TITLE_LENGTH = 80;

// `crypto.randomUUID` needs https.
export const newId = () => [...crypto.getRandomValues(new Uint32Array(2))].map((n) => n.toString(36)).join("");

export function newChat(id = newId()) {
  const settings = { name: "", model: "", system: "", temperature: null, think: "" };
  return { format: FORMAT, id, updated: Date.now(), ...settings, turns: [] };
}

export function newTurn(prompt) {
  const reply = { content: "", reasoning: "", model: "", ending: "", error: "", figures: "" };
  return { id: newId(), prompt, ...reply, startsContext: false, earlier: [], later: [] };
}

/** Return the chat that was stored as this text, or null if it is damaged or of another format. */
export function parseChat(text, id) {
  try {
    const chat = JSON.parse(text);
    const hasTemperature = chat.temperature === null || Number.isFinite(chat.temperature);
    const isChat = chat.format === FORMAT && hasTemperature && hasTypesOf(newChat(id), chat);
    return isChat && areTurns(chat.turns) ? { ...chat, id } : null;
  } catch {
    return null;
  }
}

const TURN_EXAMPLE = newTurn("");
const areTurns = (turns) => Array.isArray(turns) && turns.every(isTurn);
const areVersions = (all) => Array.isArray(all) && all.every((turns) => areTurns(turns) && turns.length > 0);
const isTurn = (turn) => hasTypesOf(TURN_EXAMPLE, turn) && areVersions(turn.earlier) && areVersions(turn.later);

function hasTypesOf(example, value) {
  return Object.entries(example).every(([key, each]) => each === null || typeof value[key] === typeof each);
}

export function titleOf(chat, draft) {
  const opening = (chat.turns[0]?.prompt ?? draft ?? "").trim().slice(0, TITLE_LENGTH);
  return chat.name.trim() || opening.replace(/\s+/g, " ").trim() || "New chat";
}

export const hasReply = (turn) => Boolean(turn.content || turn.reasoning);

/** Put a turn with this message, and no reply yet, in the place of the turn at `index` and those after it. */
export function addVersion(chat, index, prompt) {
  const old = chat.turns[index];
  const turn = { ...newTurn(prompt), startsContext: old.startsContext };
  const versions = [...takeVersions(chat, index), [turn]];
  putVersions(chat, versions, versions.length - 1);
}

export function stepVersion(chat, index, step) {
  const { earlier, later } = chat.turns[index];
  if (!(step < 0 ? earlier : later).length) return;
  putVersions(chat, takeVersions(chat, index), earlier.length + step);
}

/** Remove one turn. Its other versions stay. */
export function removeTurn(chat, index) {
  const position = chat.turns[index].earlier.length;
  const versions = takeVersions(chat, index);
  const [removed, ...rest] = versions[position];
  chat.turns.push(...rest);
  const restVersions = rest.length ? takeVersions(chat, index) : [];
  for (const [first] of restVersions) first.startsContext ||= removed.startsContext;
  versions.splice(position, 1, ...restVersions);
  const shown = rest.length ? versions.findIndex(([first]) => first === rest[0]) : Math.max(position - 1, 0);
  if (versions.length) putVersions(chat, versions, shown);
}

/** Cut the chat off before `index`, and return every version of what followed, in order. */
function takeVersions(chat, index) {
  const shown = chat.turns.splice(index);
  const { earlier, later } = shown[0];
  Object.assign(shown[0], { earlier: [], later: [] });
  return [...earlier, shown, ...later];
}

function putVersions(chat, versions, shown) {
  Object.assign(versions[shown][0], { earlier: versions.slice(0, shown), later: versions.slice(shown + 1) });
  chat.turns.push(...versions[shown]);
}

/** Return the turns that the model is given. A message that could never fit is not among them. */
export function turnsInContext({ turns }) {
  const start = turns.findLastIndex((turn) => turn.startsContext);
  return turns.slice(Math.max(start, 0)).filter((turn) => turn.ending !== "tooLong" || hasReply(turn));
}

/** Leave out the older half of the context. Each cut costs a new prefill, so cuts are few and large. */
export function forgetOlderTurns(chat) {
  const turns = turnsInContext(chat);
  if (turns.length > 1) turns[Math.floor(turns.length / 2)].startsContext = true;
}

/** Return the turns as chat messages. A reply goes back exactly as it came, for the prefix cache. */
export function messagesOf({ system }, turns) {
  const messages = system.trim() ? [{ role: "system", content: system }] : [];
  for (const turn of turns) {
    messages.push({ role: "user", content: turn.prompt });
    const reasoning = turn.reasoning ? { reasoning_content: turn.reasoning } : {};
    if (hasReply(turn)) messages.push({ role: "assistant", content: turn.content, ...reasoning });
  }
  return messages;
}
