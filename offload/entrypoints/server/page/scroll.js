// Keeps the end of the conversation in view, unless the reader has scrolled away from it.

import { $ } from "./dom.js";

const NEAR_END_PX = 24;

const scroller = $("#scroller");
let isFollowing = true;
let lastTop = 0;

const distanceToEnd = () => scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight;

export function followEnd() {
  isFollowing = true;
  settle();
}

function settle() {
  if (isFollowing) scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
  $("#to-end").hidden = distanceToEnd() <= NEAR_END_PX;
}

/** Only the reader moves up and away from the end. Growing text and a shrinking window leave the top alone. */
function noteMove() {
  const top = scroller.scrollTop;
  if (top < lastTop && distanceToEnd() > 1) isFollowing = false;
  else if (top !== lastTop && distanceToEnd() <= NEAR_END_PX) isFollowing = true;
  lastTop = top;
  $("#to-end").hidden = isFollowing || distanceToEnd() <= NEAR_END_PX;
}

scroller.addEventListener("scroll", noteMove);
// What the reader opens should stay under the pointer, and not be pushed up by the end.
scroller.addEventListener("click", ({ target }) => {
  if (target.closest("summary, [data-action^=edit]")) isFollowing = false;
});
$("#to-end").addEventListener("click", () => {
  scroller.focus();
  followEnd();
});

const observer = new ResizeObserver(settle);
observer.observe(scroller);
observer.observe($("#turns"));
