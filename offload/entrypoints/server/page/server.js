// Polls the server for what it offers and what it is doing.

import { ApiError, fetchJson } from "./api.js";
import { notify, withdraw } from "./notices.js";
import { addView, renderSoon } from "./render.js";

const POLL_MS = 1000;
const LOCKED_POLL_MS = 5000; // Each refusal leaves a line in the server's log.
export const ANSWER_TIMEOUT_MS = 4000;

export const server = {
  link: "connecting", // or "up", "down" or "locked"
  problem: "",
  status: null, // null unless the link is up, so that nothing stale can be shown
  models: [],
  lastStatuses: new Map(), // of each model that has been seen loaded, for what it can do
};

let numAsked = 0;
let lastAnswered = 0;
let askedAt = 0;

export async function refresh() {
  const number = ++numAsked;
  askedAt = performance.now();
  const answer = await ask();
  if (number < lastAnswered) return;
  lastAnswered = number;
  if (answer.link !== "up") server.lastStatuses.clear(); // The next server may give a name to another model.
  if (answer.status?.state === "ready") server.lastStatuses.set(answer.status.model, answer.status);
  Object.assign(server, answer);
  renderSoon();
}

async function ask() {
  const get = (path) => fetchJson(path, { timeoutMs: ANSWER_TIMEOUT_MS });
  try {
    const [status, models] = await Promise.all([get("status"), get("v1/models")]);
    return { link: "up", status, models: models.data.map(({ id }) => id) };
  } catch (error) {
    const problem = error instanceof ApiError ? error.message : "The server is not answering.";
    return { link: error.status === 401 ? "locked" : "down", status: null, problem };
  }
}

export async function poll() {
  const isDue = server.link !== "locked" || performance.now() - askedAt >= LOCKED_POLL_MS;
  if (isDue && !document.hidden) await refresh();
  setTimeout(poll, POLL_MS);
}

document.addEventListener("visibilitychange", () => {
  if (!document.hidden) refresh();
});

addView(() => {
  if (server.link === "down") notify("down", `${server.problem} The page keeps trying.`);
  else withdraw("down");
});
