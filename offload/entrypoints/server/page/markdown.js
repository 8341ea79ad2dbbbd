// Shows a growing text as Markdown. The server parses it into a tree, and only the elements named here are
// built from that. Text that has not been parsed is shown as it is.

import { ApiError, fetchJson } from "./api.js";
import { $, element, fromTemplate, setText } from "./dom.js";
import { joined } from "./format.js";
import { server } from "./server.js";
import { copy } from "./share.js";

const STEP_LENGTH = 8192; // the most new text in one request
const NUM_OPEN_BLOCKS = 2; // Half a line can look like a new block, and then join the one before it.
const PAUSE_MS = 150;
const PAUSE_MS_PER_CHARACTER = 0.05; // A long block is parsed less often.
const LATE_MS = 1500;
const RETRY_MS = 2000;
const TIMEOUT_MS = 15_000;

const PLAIN_TAGS = new Set("p ul ol li blockquote hr br em strong s code thead tbody tr th td".split(" "));
const DIRECTED_TAGS = new Set(["p", "ul", "ol", "blockquote"]);
const ALIGNMENTS = new Set(["left", "center", "right"]);
const LINK_PATTERN = /^(https?:\/\/|mailto:)/i;

// Views wait here for their turn. The last goes first, since the end of a chat is what is in sight.
const waiting = [];
let isParsing = false;

async function parseWaiting() {
  if (isParsing) return;
  isParsing = true;
  while (waiting.length) await waiting.pop().parse();
  isParsing = false;
}

export class MarkdownView {
  #blocks = element("div", { className: "markdown" });
  #rest = element("p", { className: "unparsed", dir: "auto" });
  #text = "";
  #parsedLength = 0;
  #settledLength = 0; // No later text can change the blocks before this, so they are never sent again.
  #numSettled = 0;
  #numResets = 0;
  #isBusy = false;
  #isLate = false;
  #isRefused = false;

  constructor(container) {
    container.append(this.#blocks, this.#rest);
    container.addEventListener("click", ({ target }) => {
      const button = target.closest(".code button");
      if (button) copy($("code", button.closest(".code")).textContent, button);
    });
  }

  show(source) {
    const text = source.replace(/\r\n?/g, "\n");
    if (!text.startsWith(this.#text)) this.#reset();
    this.#text = text;
    this.#update();
  }

  #reset() {
    this.#blocks.replaceChildren();
    this.#parsedLength = this.#settledLength = this.#numSettled = 0;
    this.#isRefused = false;
    this.#numResets += 1;
  }

  #update() {
    const rest = this.#text.slice(this.#parsedLength);
    const canParse = server.link === "up" && !this.#isRefused;
    // The few words that the next answer will bring are not worth a flicker.
    const isAboutToCome = canParse && !this.#isLate && this.#parsedLength > 0 && rest.length < STEP_LENGTH;
    setText(this.#rest, isAboutToCome ? "" : rest.trim());
    this.#rest.hidden = !this.#rest.textContent;
    if (rest && canParse && !this.#isBusy) {
      this.#isBusy = true;
      waiting.push(this);
      queueMicrotask(parseWaiting);
    }
  }

  async parse() {
    const numResets = this.#numResets;
    const end = Math.min(this.#text.length, this.#parsedLength + STEP_LENGTH);
    const source = this.#text.slice(this.#settledLength, end);
    let pauseMs = end < this.#text.length ? 0 : PAUSE_MS + PAUSE_MS_PER_CHARACTER * source.length;
    const lateTimer = setTimeout(() => {
      this.#isLate = true;
      this.#update();
    }, LATE_MS);
    try {
      // A step can end in the middle of a surrogate pair, which JSON cannot carry.
      const body = { text: source.replace(/\p{Surrogate}/gu, "\ufffd") };
      const { blocks } = await fetchJson("markdown", { body, timeoutMs: TIMEOUT_MS });
      if (numResets === this.#numResets) this.#take(blocks, source);
      this.#isLate = false;
    } catch (error) {
      this.#isRefused = numResets === this.#numResets && error instanceof ApiError && error.status === 413;
      this.#isLate = true;
      pauseMs = RETRY_MS;
    }
    clearTimeout(lateTimer);
    this.#update();
    setTimeout(() => {
      this.#isBusy = false;
      this.#update();
    }, pauseMs);
  }

  #take(blocks, source) {
    morphChildren(this.#blocks, blocks.map(build), this.#numSettled);
    this.#parsedLength = this.#settledLength + source.length;
    const numSettled = blocks.length - NUM_OPEN_BLOCKS;
    if (numSettled > 0) {
      this.#numSettled += numSettled;
      this.#settledLength += source.split("\n", blocks[numSettled].line).join("\n").length + 1;
    }
  }
}

function build(node) {
  if (typeof node === "string") return new Text(node);
  const { tag } = node;
  const children = node.children.map(build);
  if (tag === "pre") return codeBlock(node.label, children);
  if (tag === "a") return link(node, "", children);
  if (tag === "img") return link(node, "Image: ", children);
  if (tag === "table")
    return element("div", { className: "table", tabIndex: 0 }, element("table", {}, ...children));
  // The page's own headings are the first two levels.
  if (/^h[1-6]$/.test(tag)) return element(`h${Math.min(Number(tag[1]) + 2, 6)}`, { dir: "auto" }, ...children);
  const made = element(PLAIN_TAGS.has(tag) ? tag : "span", {}, ...children);
  if (DIRECTED_TAGS.has(tag)) made.dir = "auto";
  if ("number" in node) made.value = node.number; // A list may count down, or skip.
  if (tag === "ol") {
    const numDigits = Math.max(...node.children.map(({ number }) => String(number).length));
    made.style.setProperty("--digits", Math.max(numDigits, 2));
  }
  if (ALIGNMENTS.has(node.align)) made.className = node.align;
  return made;
}

function codeBlock(label, children) {
  const block = fromTemplate("code");
  $("span", block).textContent = label;
  $("code", block).append(...children);
  return block;
}

function link({ url, title }, prefix, children) {
  const destination = joined(url, title);
  if (!LINK_PATTERN.test(url)) {
    return element("span", {}, prefix, ...children, destination && ` (${destination})`);
  }
  const properties = { href: url, title: destination, target: "_blank", rel: "noopener noreferrer" };
  return element("a", properties, prefix, ...(children.length ? children : [url]));
}

/** Make the children from `start` on equal to `wanted`. Nodes that stay keep their selection, focus and scroll. */
function morphChildren(parent, wanted, start = 0) {
  const present = [...parent.childNodes].slice(start);
  for (const extra of present.slice(wanted.length)) extra.remove();
  wanted.forEach((node, index) => {
    const old = present[index];
    if (!old) parent.append(node);
    else if (old instanceof Text && node instanceof Text && node.data.startsWith(old.data)) {
      old.appendData(node.data.slice(old.length));
    } else if (!old.cloneNode().isEqualNode(node.cloneNode())) old.replaceWith(node);
    else if (old.nodeName !== "BUTTON") morphChildren(old, [...node.childNodes]);
  });
}
