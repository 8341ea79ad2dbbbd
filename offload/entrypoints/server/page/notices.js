// The notices above the message box, and what is said only to a screen reader.

import { $, element, focusComposer, setText } from "./dom.js";

const shown = new Map(); // by topic

/** Show or update the topic's notice. `actions` maps the label of each button to what it does. */
export function notify(topic, text, actions = {}, { isProblem = true } = {}) {
  if (!shown.has(topic)) {
    const view = element("div", { className: "notice" }, element("p"));
    view.classList.toggle("problem", isProblem);
    view.firstChild.setAttribute("role", isProblem ? "alert" : "status");
    for (const [label, act] of Object.entries(actions)) {
      view.append(element("button", { onclick: () => act() }, label));
    }
    shown.set(topic, $("#notices").appendChild(view));
  }
  setText(shown.get(topic).firstChild, text);
}

export function notifyUntilDismissed(topic, text) {
  notify(topic, text, { Dismiss: () => withdraw(topic) });
}

export function withdraw(topic) {
  const view = shown.get(topic);
  if (view?.contains(document.activeElement)) focusComposer();
  view?.remove();
  shown.delete(topic);
}

export function announce(text) {
  $("#announcer").textContent = text;
}
