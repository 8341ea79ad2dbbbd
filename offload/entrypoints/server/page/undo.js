// Offers to undo deletions, the latest first.

import { notify, withdraw } from "./notices.js";
import { addView, render } from "./render.js";

let steps = [];

/** `chat` is the chat whose turns `undo` puts back as they were, or null if later changes cannot spoil it. */
export function offerUndo(message, chat, undo) {
  steps.push({ message, chat, undo });
}

/** Withdraw the offers that would also undo a newer change to this chat's turns. */
export function forgetUndo(chat) {
  steps = steps.filter((step) => step.chat !== chat);
}

const ACTIONS = {
  Undo() {
    steps.pop().undo();
    render();
  },
  Dismiss() {
    steps = [];
    render();
  },
};

addView(() => {
  if (steps.length) notify("undo", steps.at(-1).message, ACTIONS, { isProblem: false });
  else withdraw("undo");
});
