// Whatever a model, a user or the server says reaches the document only as text.

const POLL_MS = 1000;
const TIER_NAMES = { gpu: "GPU", cpu: "RAM", disk: "Disk" };
const CONTINUATION_TOKENS = 256; // a model without a chat template seldom ends by itself

const $ = (selector, within = document) => within.querySelector(selector);
const copyOf = (template) => $(template).content.firstElementChild.cloneNode(true);
const setShare = (bar, part, whole) => (bar.style.width = part ? `max(2px, ${(100 * part) / whole}%)` : "0");
const count = (number) => number.toLocaleString("en");
const speed = (perSecond) => `${Number(perSecond.toPrecision(3))} tokens/s`;

function size(nbytes) {
  const power = Math.min(3, Math.floor(Math.log2(Math.max(nbytes, 1)) / 10));
  const value = nbytes / 1024 ** power;
  return `${value.toFixed(power && value < 100 ? 1 : 0)} ${["B", "KiB", "MiB", "GiB"][power]}`;
}

// The server

let apiKey = sessionStorage.getItem("apiKey");

async function call(path, body, signal) {
  const key = apiKey; // another may be entered before the answer comes
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const method = body ? "POST" : "GET";
  const response = await fetch(path, { method, headers, body: JSON.stringify(body), signal });
  if (response.ok) return response;
  if (response.status === 401 && key === apiKey) askForKey();
  const answer = await response.json().catch(() => ({}));
  throw new Error(answer.error?.message ?? `The server answered with status ${response.status}.`);
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read; !(read = await reader.read()).done; ) {
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The connection closed before the reply was complete.");
}

async function requestReply(messages, signal) {
  const { chat_template } = await (await call("props", undefined, signal)).json();
  const streamed = { stream: true, return_progress: true, stream_options: { include_usage: true } };
  if (chat_template) return call("v1/chat/completions", { messages, ...streamed }, signal);
  const prompt = messages.map((message) => message.content).join("");
  return call("v1/completions", { prompt, max_tokens: CONTINUATION_TOKENS, ...streamed }, signal);
}

function askForKey() {
  if (apiKey) showError("The server refused that API key.");
  if (!$("#unlock").hidden) return;
  $("#unlock").hidden = false;
  $("#key").focus();
  $("#key").select();
}

function showError(message) {
  $("#error").textContent = message;
  $("#error").hidden = !message;
}

// The conversation

/** A message, and its reply as it arrives. */
class Turn {
  view = copyOf("#turn");
  reply = { role: "assistant", content: "" }; // goes back exactly as it came, for the prefix cache
  #firstPieceAt;
  #numPieces = 0;

  constructor(content) {
    this.message = { role: "user", content };
    $(".user", this.view).textContent = content;
    this.view.ariaBusy = "true";
  }

  get begun() {
    return this.#numPieces > 0;
  }

  take({ choices, prompt_progress, timings }) {
    const { text, delta = {}, finish_reason } = choices?.[0] ?? {};
    if (prompt_progress && !this.begun) this.#showPrefill(prompt_progress);
    if (delta.reasoning_content) this.#add("reasoning_content", ".reasoning", delta.reasoning_content);
    if (delta.content || text) this.#add("content", ".reply", delta.content || text);
    if (finish_reason === "length") this.ending = "reached the length limit";
    if (timings) this.#showTimings(timings);
  }

  close() {
    if (this.ending) $(".figures", this.view).append(` · ${this.ending}`);
    $(".prefill", this.view).hidden = true;
    this.view.ariaBusy = "false";
  }

  #add(field, selector, piece) {
    // The reasoning is open while it is all there is to read.
    if (!this.reply[field]) $("details", this.view).open = field !== "content";
    this.reply[field] = (this.reply[field] ?? "") + piece;
    const shown = $(selector, this.view);
    shown.append(shown.textContent ? piece : piece.trimStart());
    $("details", this.view).hidden = !this.reply.reasoning_content;
    $(".prefill", this.view).hidden = true;

    // A piece is usually one token. The true count comes at the end.
    this.#firstPieceAt ??= performance.now();
    const seconds = (performance.now() - this.#firstPieceAt) / 1000;
    this.#say(seconds > 0.5 ? `About ${speed(this.#numPieces / seconds)}` : "Writing");
    this.#numPieces += 1;
  }

  #showPrefill({ total, cache, processed, time_ms }) {
    const computed = processed - cache;
    const secondsLeft = computed && Math.ceil(((total - processed) * time_ms) / computed / 1000);
    setShare($(".cached", this.view), cache, total);
    setShare($(".computed", this.view), computed, total);
    this.#say(
      `Reading the prompt: ${count(processed)} of ${count(total)} tokens`,
      cache && `${count(cache)} cached`,
      secondsLeft && `${secondsLeft} s left`,
    );
  }

  #showTimings({ prompt_n, cache_n, prompt_ms, predicted_n, predicted_per_second }) {
    const cached = cache_n ? ` (${count(cache_n)} cached)` : "";
    this.#say(
      `Prompt ${count(prompt_n + cache_n)} tokens${cached} in ${(prompt_ms / 1000).toFixed(1)} s`,
      `reply ${count(predicted_n)} tokens${predicted_per_second ? ` at ${speed(predicted_per_second)}` : ""}`,
    );
  }

  #say(...figures) {
    $(".figures", this.view).textContent = figures.filter(Boolean).join(" · ");
  }
}

let turns = [];
let activeRequest = null; // the AbortController of the reply that is arriving

async function send() {
  const draft = $("#draft");
  if (activeRequest || !draft.value.trim()) return;
  const turn = new Turn(draft.value);
  const messages = [...turns.flatMap(({ message, reply }) => [message, reply]), turn.message];
  turns.push(turn);
  setDraft("");
  showError("");
  setActiveRequest(new AbortController());
  $("#messages").append(turn.view);
  turn.view.scrollIntoView({ block: "end" });
  try {
    for await (const chunk of chunksOf(await requestReply(messages, activeRequest.signal))) {
      keepingEndInView(() => turn.take(chunk));
    }
  } catch (error) {
    const stopped = activeRequest.signal.aborted;
    turn.ending = stopped ? "stopped" : "cut short";
    if (!stopped) showError(error instanceof TypeError ? "The server cannot be reached." : error.message);
    if (!turn.begun && turns.includes(turn)) {
      turns.pop().view.remove();
      setDraft([turn.message.content, draft.value].filter(Boolean).join("\n"));
    }
  }
  turn.close();
  setActiveRequest(null);
}

/** Keep the end in view through a change, unless the reader has scrolled away from it. */
function keepingEndInView(change) {
  const scroller = $("#scroller");
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 48;
  change();
  if (atEnd) scroller.scrollTop = scroller.scrollHeight;
}

function setActiveRequest(controller) {
  activeRequest = controller;
  if ($("#composer").contains(document.activeElement)) $("#draft").focus();
  $("#send").hidden = Boolean(controller);
  $("#stop").hidden = !controller;
}

function setDraft(text) {
  $("#draft").value = text;
  fitDraft();
}

function fitDraft() {
  $("#draft").style.height = "auto";
  $("#draft").style.height = `${$("#draft").scrollHeight}px`;
}

// The tiers

const readRates = Array(60).fill(0);
let lastPoll = null;

async function poll() {
  if ($("#unlock").hidden && !document.hidden) {
    try {
      showStatus(await (await call("status")).json());
    } catch {
      $("#activity").textContent = $("#unlock").hidden ? "The server cannot be reached." : "Locked";
    }
  }
  setTimeout(poll, POLL_MS);
}

function showStatus({ model, context, running, waiting, prefixes, read_bytes, tiers }) {
  $("#model").textContent = model;
  $("#activity").textContent = [
    running ? `${running} running, ${waiting} waiting` : "Idle",
    `${prefixes} cached ${prefixes === 1 ? "prefix" : "prefixes"}`,
    `Context of ${count(context)} tokens`,
  ].join("\n");

  const total = Object.values(tiers).reduce((sum, tier) => sum + tier.weight_bytes + tier.cache_bytes, 0);
  const present = Object.keys(TIER_NAMES).filter((name) => name in tiers);
  $("#tiers").replaceChildren(...present.map((name) => tierView(name, tiers[name], total)));

  const now = performance.now() / 1000;
  const rate = lastPoll ? Math.max(0, read_bytes - lastPoll.read_bytes) / (now - lastPoll.now) : 0;
  lastPoll = { now, read_bytes };
  readRates.shift();
  readRates.push(rate);
  const peak = Math.max(...readRates, 1);
  const points = readRates.map((each, index) => `${index},${1 - each / peak}`);
  $("#read-history").setAttribute("points", `0,1 ${points.join(" ")} ${readRates.length - 1},1`);
  $("#read-rate").textContent = `${size(rate)}/s`;
}

/** The bar is the tier's budget. The disk has none, so its bar is all that the tiers hold. */
function tierView(name, { budget_bytes, weight_bytes, cache_bytes }, total) {
  const view = copyOf("#tier");
  view.dataset.tier = name;
  $("h3", view).textContent = TIER_NAMES[name];
  const percent = Math.round((100 * (weight_bytes + cache_bytes)) / total);
  $(".budget", view).textContent = budget_bytes ? `budget ${size(budget_bytes)}` : `${percent}% of the total`;
  for (const [kind, nbytes] of Object.entries({ weights: weight_bytes, cache: cache_bytes })) {
    setShare($(`i.${kind}`, view), nbytes, budget_bytes ?? total);
    $(`dd.${kind}`, view).textContent = size(nbytes);
  }
  return view;
}

// Controls

$("#composer").addEventListener("submit", (event) => {
  event.preventDefault();
  send();
});
$("#draft").addEventListener("input", fitDraft);
$("#draft").addEventListener("keydown", (event) => {
  const onPhone = matchMedia("(pointer: coarse)").matches; // whose keyboard has no Shift-Enter
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || onPhone) return;
  event.preventDefault();
  send();
});
$("#stop").addEventListener("click", () => activeRequest?.abort());
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.isComposing) activeRequest?.abort();
});
$("#new-chat").addEventListener("click", () => {
  activeRequest?.abort();
  turns = [];
  $("#messages").replaceChildren();
  showError("");
  $("#draft").focus();
});
$("#unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  apiKey = $("#key").value.trim();
  sessionStorage.setItem("apiKey", apiKey);
  $("#unlock").hidden = true;
  showError("");
  $("#draft").focus();
});

poll();
