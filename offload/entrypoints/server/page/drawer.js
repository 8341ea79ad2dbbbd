// On a narrow screen a side panel is hidden, and moves into a modal dialog when it is asked for.

import { $ } from "./dom.js";

const drawer = $("#drawer");
const home = new Comment(); // marks the panel's place in the page

function openDrawer(panel) {
  panel.replaceWith(home);
  drawer.append(panel);
  drawer.ariaLabel = panel.ariaLabel;
  drawer.showModal();
}

export function closeDrawer() {
  drawer.close();
  if (drawer.firstChild) home.replaceWith(drawer.firstChild);
}

$("#open-chats").addEventListener("click", () => openDrawer($("#chats")));
$("#open-details").addEventListener("click", () => openDrawer($("#details")));
$("#glance").addEventListener("click", () => openDrawer($("#details")));
drawer.addEventListener("close", () => {
  if (!drawer.open) closeDrawer();
});
drawer.addEventListener("click", ({ target }) => {
  if (target === drawer || target.closest(".close")) closeDrawer(); // The backdrop counts as the dialog.
});
