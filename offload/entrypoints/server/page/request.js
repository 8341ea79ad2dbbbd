// Turns a chat and its settings into a request.

import { messagesOf, turnsInContext } from "./chat.js";
import { server } from "./server.js";
import { Storage } from "./storage.js";

const CONTINUATION_TOKENS = 256; // A model without a chat template seldom ends by itself.
const THINK_FIELDS = new Map([
  ["off", { enable_thinking: false }],
  ["on", { enable_thinking: true }],
  ...["low", "medium", "high"].map((level) => [level, { reasoning_effort: level }]),
]);
const STREAMED = { stream: true, return_progress: true, stream_options: { include_usage: true } };

export const preferences = new Storage("localStorage", "preference");

/** Return the chat's model, or if the server does not offer it, the one that a new chat would get. */
export function modelOf(chat) {
  const wishes = [chat.model, preferences.read("model"), server.status?.model];
  return wishes.find((id) => server.models.includes(id)) ?? server.models[0] ?? chat.model;
}

/** Return the model's name without its owner, unless that is what tells it from another. */
export function shortName(model) {
  const end = (id) => id.slice(id.lastIndexOf("/") + 1);
  return server.models.some((id) => id !== model && end(id) === end(model)) ? model : end(model);
}

/** Return what the chat's model can do, or undefined if it has not been seen loaded. */
export const traitsOf = (chat) => server.lastStatuses.get(modelOf(chat));

export function thinkChoices(chat) {
  return traitsOf(chat)?.think_choices ?? [...new Set(["off", "on", chat.think])].filter(Boolean);
}

/** Return the chat's choice if its model has it, and otherwise "", which is the default. */
export const thinkOf = (chat) => (thinkChoices(chat).includes(chat.think) ? chat.think : "");

export function requestFor(chat) {
  const messages = messagesOf(chat, turnsInContext(chat));
  const shared = { model: modelOf(chat) || undefined, temperature: chat.temperature ?? undefined, ...STREAMED };
  if (traitsOf(chat)?.has_chat_template === false) {
    const prompt = messages
      .map(({ role, content }) => (role === "system" ? `${content}\n\n` : content))
      .join("");
    return { path: "v1/completions", body: { prompt, max_tokens: CONTINUATION_TOKENS, ...shared } };
  }
  return { path: "v1/chat/completions", body: { messages, ...THINK_FIELDS.get(thinkOf(chat)), ...shared } };
}
