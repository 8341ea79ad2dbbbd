// One turn: a message, its reply, and what can be done with them.

import { addVersion, hasReply, removeTurn, stepVersion } from "./chat.js";
import { $, focusComposer, fromTemplate, setShare, setText } from "./dom.js";
import { Editor } from "./editor.js";
import { joined } from "./format.js";
import { open, save } from "./library.js";
import { MarkdownView } from "./markdown.js";
import { announce } from "./notices.js";
import { render } from "./render.js";
import { modelOf, shortName } from "./request.js";
import { followEnd } from "./scroll.js";
import { server } from "./server.js";
import { copy } from "./share.js";
import { forgetUndo, offerUndo } from "./undo.js";
import { isBeingWritten, write, writers } from "./writer.js";

const ENDINGS = new Map([
  ["stopped", "Stopped."],
  ["interrupted", "The reply was interrupted."],
  ["length", "The reply reached its length limit."],
  ["full", "The context is full. Older turns can stay on the page without being sent to the model."],
  ["tooLong", "This turn alone is too long for the context. Edit it, or serve with a larger --context."],
]);
const RESUMABLE = new Set(["stopped", "interrupted", "length", "failed"]);
const CHANGING_ACTIONS = ["remember", "editPrompt", "earlier", "later", "retry", "editReply", "remove"];

export class TurnView {
  element = fromTemplate("turn");
  #chat;
  #turn;
  #reply = new MarkdownView($(".reply", this.element));
  #promptEditor;
  #replyEditor;
  #wasThinking = false;
  #wasWriting = false;
  #drawnFrom = [];

  constructor(chat, turn) {
    this.#chat = chat;
    this.#promptEditor = new Editor({
      chat,
      place: `${turn.id}/prompt`,
      original: $(".prompt", this.element),
      opener: this.#button("editPrompt"),
      label: "Send",
      accept: (text) => this.#askAgain(text),
    });
    this.#replyEditor = new Editor({
      chat,
      place: `${turn.id}/reply`,
      original: $(".reply", this.element),
      opener: this.#button("editReply"),
      label: "Save",
      accept: (content) =>
        this.#changeWithUndo("Edited a reply.", () => Object.assign(this.#turn, { content })),
    });
    this.element.addEventListener("click", ({ target, detail }) => {
      const button = target.closest("[data-action]");
      // After a deletion, the second click of a double click would land on the next turn's button.
      const isRepeat = detail > 1 && !button?.closest(".versions");
      if (button && !isRepeat && button.ariaDisabled !== "true") this.#actions[button.dataset.action](button);
    });
  }

  #actions = {
    copyPrompt: (button) => copy(this.#turn.prompt, button),
    copyReply: (button) => copy(this.#turn.content.trim(), button),
    editPrompt: () => this.#promptEditor.open(this.#turn.prompt),
    editReply: () => this.#replyEditor.open(this.#turn.content),
    retry: () => this.#askAgain(this.#turn.prompt),
    resume: () => this.#write(),
    forget: () => this.#write({ mayForget: true }),
    earlier: () => this.#stepVersion(-1, "earlier"),
    later: () => this.#stepVersion(1, "later"),
    remove: () => {
      this.#changeWithUndo("Deleted a turn.", () => removeTurn(this.#chat, this.#index));
      focusComposer();
    },
    remember: () => {
      this.#change(() => Object.assign(this.#turn, { startsContext: false }));
      focusComposer();
    },
  };

  get #index() {
    return this.#chat.turns.indexOf(this.#turn);
  }

  #button(action, within = this.element) {
    return $(`[data-action=${action}]`, within);
  }

  #askAgain(prompt) {
    addVersion(this.#chat, this.#index, prompt);
    this.#write();
  }

  #write(options) {
    write(this.#chat, options);
    followEnd();
    focusComposer();
  }

  #stepVersion(step, action) {
    const index = this.#index;
    this.#change(() => stepVersion(this.#chat, index, step));
    this.#button(action, $("#turns").children[index]).focus();
  }

  #change(apply) {
    forgetUndo(this.#chat);
    apply();
    save(this.#chat);
    render();
  }

  #changeWithUndo(message, apply) {
    const chat = this.#chat;
    const turns = structuredClone(chat.turns);
    apply();
    save(chat);
    offerUndo(message, chat, () => {
      chat.turns = turns;
      save(chat);
      open(chat);
    });
    render();
  }

  /** `turn` keeps its id, but may be a new object after an undo or a change in another tab. */
  draw(turn) {
    this.#turn = turn;
    const isLast = turn === this.#chat.turns.at(-1);
    const isBusy = isBeingWritten(this.#chat);
    const isWriting = isLast && isBusy;
    this.#promptEditor.draw(isBusy);
    this.#replyEditor.draw(isBusy);
    // A chat is drawn again for each token, on cores that the model may need.
    const inputs = [...Object.values(turn), this.#index, isLast, isBusy, server.link, modelOf(this.#chat)];
    if (!isWriting && inputs.every((each, index) => each === this.#drawnFrom[index])) return;
    this.#drawnFrom = inputs;
    $(".cut", this.element).hidden = !turn.startsContext || turn === this.#chat.turns[0];
    setText($(".prompt", this.element), turn.prompt);
    this.#reply.show(turn.content);
    this.#drawReasoning(isWriting);
    this.#drawProgress(isWriting);
    this.#drawEnding(isWriting, isLast);
    this.#drawActions(isBusy);
    this.element.classList.toggle("writing", isWriting);
    if (this.#wasWriting && !isWriting)
      announce(joined(turn.content, $(".ending p", this.element).textContent));
    this.#wasWriting = isWriting;
  }

  #drawReasoning(isWriting) {
    const { reasoning, content } = this.#turn;
    const details = $("details", this.element);
    details.hidden = !reasoning.trim();
    setText($(".reasoning", details), reasoning.trim());
    // It is open while it is all there is to read. Between those moments, it is the reader's to open.
    const isThinking = Boolean(reasoning) && !content;
    if (isThinking !== this.#wasThinking) details.open = isThinking;
    this.#wasThinking = isThinking;
    setText($("summary", details), isThinking && isWriting ? "Thinking…" : "Reasoning");
  }

  #drawProgress(isWriting) {
    const writer = isWriting ? writers.get(this.#chat) : undefined;
    const prefill = writer?.prefill;
    $(".prefill", this.element).hidden = !prefill;
    if (prefill) {
      setShare($(".cached", this.element), prefill.cache, prefill.total);
      setShare($(".computed", this.element), prefill.processed - prefill.cache, prefill.total);
    }
    const { model, figures } = this.#turn;
    const finished = joined(model !== modelOf(this.#chat) && shortName(model), figures);
    setText(
      $(".figures", this.element),
      isWriting ? (writer?.progress ?? "Being written in another tab") : finished,
    );
  }

  #drawEnding(isWriting, isLast) {
    const turn = this.#turn;
    const ending = turn.ending === "writing" && !isWriting ? "interrupted" : turn.ending;
    const text = turn.error || (ENDINGS.get(ending) ?? "");
    const view = $(".ending", this.element);
    view.hidden = !text;
    view.classList.toggle("quiet", !isLast || (RESUMABLE.has(ending) && ending !== "failed"));
    setText($("p", view), ending === "full" && !isLast ? "The context was full." : text);
    this.#button("forget").hidden = !isLast || ending !== "full";
    this.#button("resume").hidden = !isLast || !RESUMABLE.has(ending);
    setText(this.#button("resume"), hasReply(turn) ? "Continue" : "Try again");
  }

  #drawActions(isBusy) {
    const { earlier, later, content } = this.#turn;
    const numVersions = earlier.length + 1 + later.length;
    $(".versions", this.element).hidden = numVersions === 1;
    setText($(".versions span", this.element), `${earlier.length + 1} / ${numVersions}`);
    this.#button("copyReply").hidden = this.#button("editReply").hidden = !content;
    // Unlike `disabled`, this lets a button keep the focus.
    const isAtEnd = { earlier: !earlier.length, later: !later.length };
    for (const action of CHANGING_ACTIONS) {
      this.#button(action).ariaDisabled = String(isBusy || Boolean(isAtEnd[action]));
    }
  }
}
