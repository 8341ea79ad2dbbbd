// The message box. Stop appears beside Send and never in its place, so a double click cannot hit it.

import { newTurn } from "./chat.js";
import { $, isTouch, setGrowingValue, submitOnEnter } from "./dom.js";
import { getDraft, setDraft } from "./drafts.js";
import { current, save } from "./library.js";
import { addView, render } from "./render.js";
import { followEnd } from "./scroll.js";
import { isBeingWritten, stop, write, writers } from "./writer.js";

const field = $("#draft");
const canSend = () => Boolean(field.value.trim()) && !isBeingWritten(current);

submitOnEnter(field);
field.addEventListener("input", () => {
  setDraft(current, "", field.value || null);
  if (!current.turns.length) save(current); // Its draft alone earns a new chat a place in the list.
  render();
});

$("#composer").addEventListener("submit", (event) => {
  event.preventDefault();
  if (!canSend()) return;
  current.turns.push(newTurn(field.value));
  setDraft(current, "", null);
  write(current);
  followEnd();
  if (!isTouch()) field.focus();
});

$("#stop").addEventListener("click", () => stop(current));
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !event.isComposing && !$("#drawer").open) stop(current);
});

addView(() => {
  setGrowingValue(field, getDraft(current) ?? "");
  $("#send").ariaDisabled = String(!canSend());
  if (!writers.has(current) && document.activeElement === $("#stop")) $(isTouch() ? "#send" : "#draft").focus();
  $("#stop").hidden = !writers.has(current);
});
