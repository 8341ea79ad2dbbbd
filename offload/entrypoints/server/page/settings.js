// The open chat's settings: its model, thinking, system prompt, temperature and name.

import { messagesOf } from "./chat.js";
import { $, setOptions, setText, setValue } from "./dom.js";
import { chatTitle, current, save } from "./library.js";
import { addView, render } from "./render.js";
import { modelOf, preferences, shortName, thinkChoices, thinkOf, traitsOf } from "./request.js";
import { server } from "./server.js";
import { downloadJson } from "./share.js";

const UNKNOWN_TEMPERATURE = 1; // where the slider rests until the model's default is known

function change(settings) {
  save(Object.assign(current, settings));
  render();
}

for (const name of ["system", "name", "think"]) {
  $(`#${name}`).addEventListener("input", ({ target }) => change({ [name]: target.value }));
}
$("#model").addEventListener("input", ({ target }) => {
  preferences.write("model", target.value);
  change({ model: target.value });
});
$("#temperature").addEventListener("input", ({ target }) => change({ temperature: target.valueAsNumber }));
$("#reset-temperature").addEventListener("click", () => {
  $("#temperature").focus();
  change({ temperature: null });
});
$("#export").addEventListener("click", () => {
  downloadJson(chatTitle(current), { messages: messagesOf(current, current.turns) });
});

function drawModel() {
  const hasChoice = server.models.length > 1;
  $("#model").hidden = !hasChoice;
  $("#only-model").hidden = hasChoice;
  setText($("#only-model"), shortName(modelOf(current)));
  $("#model").title = $("#only-model").title = modelOf(current);
  const pairs = server.models.map((id) => [id, shortName(id)]);
  setOptions($("#model"), pairs, modelOf(current));
  const state = stateOf(modelOf(current));
  setText($("#state"), state);
  $("#state").dataset.state = state;
}

function stateOf(model) {
  if (server.link !== "up") return { connecting: "Connecting", down: "Offline", locked: "Locked" }[server.link];
  const state = server.status.model === model ? server.status.state : "unloaded";
  return { ready: "Loaded", loading: "Loading" }[state] ?? "Not loaded";
}

function drawThinking() {
  const choices = thinkChoices(current);
  $("#thinking").hidden = !choices.length || (server.link !== "up" && !current.think);
  const pairs = choices.map((choice) => [choice, choice[0].toUpperCase() + choice.slice(1)]);
  setOptions($("#think"), [["", "Default"], ...pairs], thinkOf(current));
}

function drawTemperature() {
  const usual = traitsOf(current)?.temperature;
  const usualText = usual === undefined ? "Default" : `${Number(usual.toFixed(2))} (default)`;
  const text = current.temperature === null ? usualText : String(current.temperature);
  setText($("#temperature-value"), text);
  setValue($("#temperature"), String(current.temperature ?? usual ?? UNKNOWN_TEMPERATURE));
  $("#temperature").ariaValueText = text;
  $("#reset-temperature").hidden = current.temperature === null;
}

addView(() => {
  drawModel();
  drawThinking();
  drawTemperature();
  setValue($("#system"), current.system);
  setValue($("#name"), current.name);
  $("#name").placeholder = chatTitle(current);
  $("#export").disabled = !current.turns.length;
});
