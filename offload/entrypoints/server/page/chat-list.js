// The list of chats, newest first.

import { $, focusComposer, fromTemplate, setChildren, setText } from "./dom.js";
import { closeDrawer } from "./drawer.js";
import { allChats, chatTitle, current, open, openNew, remove } from "./library.js";
import { addView, render } from "./render.js";
import { isBeingWritten, stop } from "./writer.js";

const rows = new WeakMap(); // by chat

function newRow(chat) {
  const row = fromTemplate("chat");
  $("a", row).addEventListener("click", (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return; // The browser opens another tab.
    event.preventDefault();
    closeDrawer();
    open(chat);
    focusComposer();
  });
  $("button", row).addEventListener("click", ({ detail }) => {
    if (detail > 1) return; // The next row has moved under the pointer.
    closeDrawer(); // It would cover the offer to undo.
    stop(chat);
    remove(chat);
    render();
    focusComposer();
  });
  rows.set(chat, row);
  return row;
}

function drawRow(chat) {
  const row = rows.get(chat) ?? newRow(chat);
  const link = $("a", row);
  const title = chatTitle(chat);
  if (link.textContent !== title || link.hash !== `#${chat.id}`) {
    link.textContent = link.title = title;
    link.href = `#${chat.id}`;
    $("button", row).ariaLabel = `Delete “${title}”`;
  }
  link.ariaCurrent = chat === current ? "page" : null;
  row.classList.toggle("writing", isBeingWritten(chat));
  return row;
}

function mentions(chat, query) {
  const texts = [chatTitle(chat), ...chat.turns.flatMap(({ prompt, content }) => [prompt, content])];
  return texts.some((text) => text.toLowerCase().includes(query));
}

for (const button of document.querySelectorAll(".new-chat")) {
  button.addEventListener("click", () => {
    closeDrawer();
    openNew();
    focusComposer();
  });
}
$("#search").addEventListener("input", render);

addView(() => {
  const query = $("#search").value.trim().toLowerCase();
  const chats = allChats().filter((chat) => !query || mentions(chat, query));
  setChildren($("#chat-list"), chats.map(drawRow));
  $("#chats-note").hidden = chats.length > 0;
  setText($("#chats-note"), query ? "No chat mentions that." : "Your chats will be listed here.");
});
