// Requests to the server.

import { Storage } from "./storage.js";

const storage = new Storage("sessionStorage", "access");
let apiKey = storage.read("key");

/** The server's own refusal. Any other error means that it could not be reached. */
export class ApiError extends Error {
  constructor({ message, code } = {}, status = null) {
    super(message ?? `The server answered with status ${status}.`);
    this.code = code;
    this.status = status;
  }
}

export function setApiKey(key) {
  apiKey = key;
  storage.write("key", key);
}

async function call(path, { body, signal, key = apiKey }) {
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const method = body ? "POST" : "GET";
  const response = await fetch(path, {
    method,
    headers,
    body: JSON.stringify(body),
    signal,
    cache: "no-store",
  });
  if (response.ok) return response;
  const answer = await response.json().catch(() => ({}));
  throw new ApiError(answer?.error, response.status);
}

export async function fetchJson(path, { timeoutMs, ...options }) {
  return (await call(path, { ...options, signal: AbortSignal.timeout(timeoutMs) })).json();
}

/** Yield the chunks of a streamed reply. */
export async function* fetchChunks(path, body, signal) {
  const response = await call(path, { body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new ApiError(chunk.error);
      yield chunk;
    }
  }
  throw new Error("The connection closed before the reply was complete.");
}
