// The form that takes the place of a message or a reply while it is edited.

import { $, fromTemplate, setGrowingValue, submitOnEnter } from "./dom.js";
import { getDraft, setDraft } from "./drafts.js";
import { render } from "./render.js";

/** It is open while it has a draft, so an edit outlasts a reload and a visit to another chat. */
export class Editor {
  #chat;
  #place;
  #original;
  #opener;
  #form = fromTemplate("editor");
  #field = $("textarea", this.#form);
  #submitButton = $(".primary", this.#form);

  constructor({ chat, place, original, opener, label, accept }) {
    this.#chat = chat;
    this.#place = place;
    this.#original = original;
    this.#opener = opener;
    this.#submitButton.textContent = label;
    original.after(this.#form);
    submitOnEnter(this.#field);
    this.#field.addEventListener("input", () => this.#setDraft(this.#field.value));
    this.#form.addEventListener("submit", (event) => {
      event.preventDefault();
      if (this.#submitButton.disabled) return;
      accept(this.#field.value); // The text is in the chat before its draft goes.
      this.#close();
    });
    $(".cancel", this.#form).addEventListener("click", () => this.#close());
    this.#form.addEventListener("keydown", (event) => {
      if (event.key !== "Escape" || event.isComposing) return;
      event.stopPropagation();
      this.#close();
    });
  }

  open(text) {
    this.#setDraft(getDraft(this.#chat, this.#place) ?? text);
    this.#field.focus();
  }

  draw(isBusy) {
    const draft = getDraft(this.#chat, this.#place);
    if (draft === null && this.#form.hidden) return;
    this.#form.hidden = draft === null;
    this.#original.classList.toggle("edited", draft !== null);
    setGrowingValue(this.#field, draft ?? "");
    this.#submitButton.disabled = isBusy || !draft?.trim();
  }

  #close() {
    const hadFocus = this.#form.contains(document.activeElement);
    this.#setDraft(null);
    if (hadFocus) this.#opener.focus();
  }

  #setDraft(text) {
    setDraft(this.#chat, this.#place, text);
    render();
  }
}
