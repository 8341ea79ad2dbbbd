// Asks for the API key. The form never takes the focus, since the user may be in the middle of a sentence.

import { ApiError, fetchJson, setApiKey } from "./api.js";
import { $, focusComposer, setText } from "./dom.js";
import { addView, render } from "./render.js";
import { ANSWER_TIMEOUT_MS, refresh, server } from "./server.js";

const form = $("#unlock");
let refusal = "";

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  const key = $("#key").value.trim();
  try {
    await fetchJson("status", { key, timeoutMs: ANSWER_TIMEOUT_MS });
    setApiKey(key);
    await refresh();
  } catch (error) {
    refusal = error instanceof ApiError ? error.message : "The key could not be checked. Try again.";
    if (error.status === 401) refusal = "The server refused that API key.";
    if (form.contains(document.activeElement)) $("#key").select();
  }
  render();
});

addView(() => {
  if (server.link === "locked") form.hidden = false;
  if (server.link === "up" && !form.hidden) {
    if (form.contains(document.activeElement)) focusComposer();
    form.hidden = true;
    form.reset();
    refusal = "";
  }
  setText($("#key-note"), form.hidden ? "" : refusal || "This server needs its API key.");
  $("#key").setAttribute("aria-invalid", Boolean(refusal));
});
