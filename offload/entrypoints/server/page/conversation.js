// The open chat's turns.

import { $, setChildren, setText } from "./dom.js";
import { chatTitle, current } from "./library.js";
import { addView } from "./render.js";
import { traitsOf } from "./request.js";
import { followEnd } from "./scroll.js";
import { TurnView } from "./turn.js";

const viewsOfChats = new WeakMap(); // They are kept so that a chat's Markdown is parsed only once.
let shownChat = null;

addView(() => {
  if (!viewsOfChats.has(current)) viewsOfChats.set(current, new Map());
  const views = viewsOfChats.get(current);
  const elements = current.turns.map((turn) => {
    if (!views.has(turn.id)) views.set(turn.id, new TurnView(current, turn));
    views.get(turn.id).draw(turn);
    return views.get(turn.id).element;
  });
  setChildren($("#turns"), elements);
  if (shownChat !== current) followEnd();
  shownChat = current;

  setText($("#title"), chatTitle(current));
  setText($("title"), current.turns.length ? `${chatTitle(current)} · offload` : "offload");
  $("#welcome").hidden = current.turns.length > 0;
  const continuesText = traitsOf(current)?.has_chat_template === false;
  const hint = continuesText
    ? "This model has no chat template, so it continues what you write."
    : "The model runs on your server, and your chats stay in this browser.";
  setText($("#welcome p"), hint);
});
