// Writes the reply of a chat's last turn as it arrives. Several chats can be written at once.
//
// A turn's `ending` is "writing" meanwhile, and then "done", "stopped", "interrupted", "failed", "length",
// "full" (older turns must be left out) or "tooLong" (there are none to leave out).

import { ApiError, fetchChunks } from "./api.js";
import { forgetOlderTurns, turnsInContext } from "./chat.js";
import { count, counted, joined, speed } from "./format.js";
import { heldChats, save } from "./library.js";
import { render, renderSoon } from "./render.js";
import { requestFor, traitsOf } from "./request.js";
import { refresh, server } from "./server.js";
import { forgetUndo } from "./undo.js";

const SAVE_MS = 1000;
const ABANDONED_MS = 10_000; // The server sends something every 3 s, and each chunk may save the chat.
const MIN_TIMED_S = 0.5;
const MAX_WRITERS = 4; // A browser opens six connections to a server, and polling needs some of them.

export const writers = new Map(); // by chat

/** Return whether a reply is arriving in this chat, in this tab or in another. */
export function isBeingWritten(chat) {
  const isFresh = Date.now() - chat.updated < ABANDONED_MS;
  return writers.has(chat) || (chat.turns.at(-1)?.ending === "writing" && isFresh);
}

/** Write the last turn's reply, or continue what it has. With `mayForget`, older turns make room for it. */
export function write(chat, { mayForget = false } = {}) {
  forgetUndo(chat);
  new Writer(chat, mayForget).run();
}

export function stop(chat) {
  writers.get(chat)?.end("stopped");
}

class Writer {
  prefill = null; // the server's last report of progress, until the reply begins
  #chat;
  #turn;
  #mayForget;
  #controller = new AbortController();
  #numPieces = 0;
  #firstPieceAt;
  #lastPieceAt;
  #finishReason;
  #numTokens = 0;

  constructor(chat, mayForget) {
    this.#chat = chat;
    this.#turn = chat.turns.at(-1);
    this.#mayForget = mayForget;
  }

  get progress() {
    if (server.link === "down") return "Waiting for the server";
    if (this.#numPieces) {
      const seconds = (this.#lastPieceAt - this.#firstPieceAt) / 1000;
      // A piece is usually one token. The true count comes at the end.
      return seconds > MIN_TIMED_S ? `About ${speed((this.#numPieces - 1) / seconds)}` : "Writing";
    }
    if (this.prefill) return describePrefill(this.prefill);
    return server.status?.state === "loading" ? `Loading ${server.status.model}` : "Waiting for the model";
  }

  async run() {
    const chat = this.#chat;
    Object.assign(this.#turn, { ending: "writing", error: "", figures: "" });
    writers.set(chat, this);
    heldChats.add(chat);
    if (writers.size > MAX_WRITERS) {
      this.end("failed", `${MAX_WRITERS} other chats are being answered. Wait for one, or stop it.`);
      return;
    }
    this.#save();
    render();
    const wholeTurns = chat.turns.filter((turn) => !turn.startsContext);
    try {
      await this.#receive();
      const isFull = this.#numTokens >= traitsOf(chat)?.context;
      if (this.#finishReason !== "length") this.end("done");
      else this.end(isFull ? this.#overflow : "length");
    } catch (error) {
      if (isOverflow(error)) {
        const ending = this.#overflow;
        for (const turn of wholeTurns) turn.startsContext = false; // Leaving them out did not help.
        this.end(ending);
      } else if (error instanceof ApiError) {
        if (error.status === 401) this.end("interrupted", "The server asked for its API key.");
        else this.end("failed", `The server said: ${error.message}`);
      } else {
        this.end("interrupted");
      }
    }
  }

  end(ending, error = "") {
    if (this.#controller.signal.aborted) return;
    this.#controller.abort();
    Object.assign(this.#turn, { ending, error });
    writers.delete(this.#chat);
    heldChats.delete(this.#chat);
    this.#save();
    render();
  }

  get #overflow() {
    return turnsInContext(this.#chat).length > 1 ? "full" : "tooLong";
  }

  async #receive() {
    let request = requestFor(this.#chat);
    for (;;) {
      this.#chat.model = this.#turn.model = request.body.model ?? "";
      try {
        for await (const chunk of fetchChunks(request.path, request.body, this.#controller.signal)) {
          this.#take(chunk);
        }
        return;
      } catch (error) {
        if (!(error instanceof ApiError) || this.#numPieces) throw error;
        // What a model can do is known only once a request has loaded it.
        if (!isOverflow(error)) await refresh();
        else if (this.#mayForget) forgetOlderTurns(this.#chat);
        const next = requestFor(this.#chat);
        if (JSON.stringify(next) === JSON.stringify(request)) throw error;
        request = next;
      }
    }
  }

  #take({ choices, prompt_progress, timings, usage }) {
    this.#controller.signal.throwIfAborted();
    const { text, delta = {}, finish_reason } = choices?.[0] ?? {};
    const content = delta.content ?? text ?? "";
    const reasoning = delta.reasoning_content ?? "";
    if (prompt_progress && !this.#numPieces) this.prefill = prompt_progress;
    if (content || reasoning) {
      this.#turn.content += content;
      this.#turn.reasoning += reasoning;
      this.prefill = null;
      this.#numPieces += 1;
      this.#lastPieceAt = performance.now();
      this.#firstPieceAt ??= this.#lastPieceAt;
    }
    this.#finishReason ??= finish_reason;
    if (usage) this.#numTokens = usage.total_tokens;
    if (timings) this.#turn.figures = describeTimings(timings);
    if (Date.now() - this.#chat.updated >= SAVE_MS) this.#save();
    renderSoon();
  }

  #save() {
    this.#chat.updated = Date.now();
    save(this.#chat);
  }
}

const isOverflow = (error) => error.code === "context_length_exceeded";

function describePrefill({ total, cache, processed, time_ms }) {
  const computed = processed - cache;
  const secondsLeft = computed && Math.ceil(((total - processed) * time_ms) / computed / 1000);
  return joined(
    `Reading the prompt: ${count(processed)} of ${count(total)} tokens`,
    cache && `${count(cache)} cached`,
    secondsLeft && `${secondsLeft} s left`,
  );
}

function describeTimings({ prompt_n, cache_n, prompt_ms, predicted_n, predicted_per_second }) {
  const cached = cache_n ? ` (${count(cache_n)} cached)` : "";
  return joined(
    `${counted(predicted_n, "token")}${predicted_per_second ? ` at ${speed(predicted_per_second)}` : ""}`,
    `prompt of ${count(prompt_n + cache_n)}${cached} in ${(prompt_ms / 1000).toFixed(1)} s`,
  );
}

addEventListener("pagehide", () => {
  for (const writer of writers.values()) writer.end("interrupted");
});
// A phone may end a hidden page without a word.
document.addEventListener("visibilitychange", () => {
  for (const chat of writers.keys()) save(chat);
});
