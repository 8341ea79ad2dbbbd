// Takes text out of the page, to the clipboard or to a file.

import { $, element } from "./dom.js";
import { announce, notifyUntilDismissed } from "./notices.js";

const CONFIRM_MS = 1500;
const DOWNLOAD_MS = 60_000;

/** Copy the text, and confirm it on the button that asked. */
export async function copy(text, button) {
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    // Browsers offer `navigator.clipboard` only over https and on localhost.
    if (!copyBySelecting(text)) {
      notifyUntilDismissed("copy", "The browser refused to copy. Select the text and copy it by hand.");
      return;
    }
  }
  announce("Copied");
  $("use", button).setAttribute("href", "#icon-done");
  setTimeout(() => $("use", button).setAttribute("href", "#icon-copy"), CONFIRM_MS);
}

function copyBySelecting(text) {
  const focused = document.activeElement;
  const holder = element("textarea", { className: "unseen", value: text, readOnly: true });
  document.body.append(holder);
  holder.focus({ preventScroll: true });
  holder.setSelectionRange(0, text.length);
  const isCopied = document.execCommand("copy");
  holder.remove();
  focused.focus({ preventScroll: true });
  return isCopied;
}

export function downloadJson(name, value) {
  const href = URL.createObjectURL(new Blob([JSON.stringify(value, null, 2)], { type: "application/json" }));
  element("a", { href, download: `${name}.json` }).click();
  setTimeout(() => URL.revokeObjectURL(href), DOWNLOAD_MS);
}
