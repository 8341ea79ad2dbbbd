// The browser's storage, which may be full or switched off. Its writes are synchronous, so one that is made
// while the page closes still lands.

const PREFIX = "offload.";

export class Storage {
  #area;
  #prefix;

  /** `area` is "localStorage" or "sessionStorage". Even reading that property can throw. */
  constructor(area, folder) {
    this.#area = area;
    this.#prefix = `${PREFIX}${folder}.`;
  }

  names() {
    const keys = attempt(() => Object.keys(window[this.#area]), []);
    return keys.filter((key) => key.startsWith(this.#prefix)).map((key) => key.slice(this.#prefix.length));
  }

  read(name) {
    return attempt(() => window[this.#area].getItem(this.#prefix + name), null);
  }

  /** Store the text, or remove the entry if it is null. Return whether the storage now agrees. */
  write(name, text) {
    const key = this.#prefix + name;
    attempt(() => (text === null ? window[this.#area].removeItem(key) : window[this.#area].setItem(key, text)));
    return this.read(name) === text;
  }

  /** Report the name of each entry that another tab changes. */
  watch(report) {
    addEventListener("storage", ({ key }) => {
      if (key?.startsWith(this.#prefix)) report(key.slice(this.#prefix.length));
    });
  }
}

function attempt(act, otherwise) {
  try {
    return act();
  } catch {
    return otherwise;
  }
}
