// Small helpers for the document. Whatever a model, a user or the server says reaches it only as text.

export const $ = (selector, within = document) => within.querySelector(selector);
export const fromTemplate = (name) => $(`#${name}-template`).content.firstElementChild.cloneNode(true);
export const isTouch = () => matchMedia("(pointer: coarse)").matches;

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** Change as little as possible, so that a selection stays and a screen reader does not start again. */
export function setText(target, text) {
  const node = target.firstChild ?? target.appendChild(new Text());
  if (!text.startsWith(node.data)) node.data = text;
  else if (text.length > node.length) node.appendData(text.slice(node.length));
}

/** Leave the children that stay where they are, since moving one takes its focus away. */
export function setChildren(parent, children) {
  const wanted = new Set(children);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  children.forEach((child, index) => {
    if (parent.children[index] !== child) parent.insertBefore(child, parent.children[index]);
  });
}

/** Give a select these pairs of value and label. An open list is left alone if they are the same. */
export function setOptions(select, pairs, value) {
  const present = [...select.options].map((option) => [option.value, option.textContent]);
  if (JSON.stringify(present) !== JSON.stringify(pairs)) {
    select.replaceChildren(...pairs.map(([each, label]) => new Option(label, each)));
  }
  setValue(select, value);
}

export function setValue(field, value) {
  if (field.value !== value) field.value = value;
}

/** Fill a textarea whose height follows a hidden copy of its text. */
export function setGrowingValue(textarea, value) {
  setValue(textarea, value);
  const { dataset } = textarea.parentElement;
  if (dataset.text !== value) dataset.text = value;
}

export function setShare(bar, part, whole) {
  bar.style.width = part ? `max(2px, ${(100 * part) / whole}%)` : "0";
}

export function submitOnEnter(textarea) {
  textarea.addEventListener("keydown", (event) => {
    // Safari ends a composition before the key that ends it arrives, and marks that key only by its code.
    const isComposing = event.isComposing || event.keyCode === 229;
    if (event.key !== "Enter" || event.shiftKey || isComposing) return;
    if (isTouch() && !event.ctrlKey && !event.metaKey) return; // A phone's keyboard has no Shift-Enter.
    event.preventDefault();
    textarea.form.requestSubmit();
  });
}

/** Put the cursor in the message box, unless that would raise a phone's keyboard. */
export function focusComposer() {
  $(isTouch() ? "#scroller" : "#draft").focus();
}
