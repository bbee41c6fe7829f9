// One message and its reply on the page, with what can be done to that reply.

import { asCurl } from "./api.js";
import { Reply } from "./reply.js";
import { TokenStrip } from "./tokens.js";

export class Turn {
  element = document.querySelector("#turn").content.firstElementChild.cloneNode(true);
  #strip = new TokenStrip(this.#part(".tokens"));
  #contextLength;

  constructor(request, contextLength) {
    this.question = request.messages.at(-1).content;
    this.reply = new Reply(request);
    this.#contextLength = contextLength;
    this.#part(".question").textContent = this.question;
    this.#part(".text").append("");
    this.#part(".reasoning p").append("");
    this.button("curl").onclick = () => this.#toggleCurl();
  }

  button(name) {
    return this.#part(`button[name=${name}]`);
  }

  /** What later requests repeat of this turn. A message that got no reply is left out. */
  get messages() {
    const { text, reasoning, tokens } = this.reply;
    const answer = { role: "assistant", content: text, ...(reasoning && { reasoning }) };
    return tokens.length ? [{ role: "user", content: this.question }, answer] : [];
  }

  /** Starts or continues the reply. Like `replay`, it returns its error and a summary for screen readers. */
  async generate(signal) {
    this.#setVerdict();
    this.#showCurl(false);
    this.#draw(true);
    await this.reply.generate(signal, () => this.#draw(true));
    this.#draw(false);
    return { error: this.reply.error, summary: `${this.reply.text} ${this.#ending()}` };
  }

  /** Sends the request again from its first token, and compares the two replies as the new one arrives. */
  async replay(signal) {
    const original = this.reply;
    const again = new Reply(original.request);
    const enough = new AbortController();
    const progress = () => {
      const shared = original.sharedTokens(again);
      this.#setVerdict("running", `Replaying: ${shared} of ${original.tokens.length} tokens match.`);
      this.#fadeBeyond(again);
      // A reply that was stopped is replayed only as far as it got.
      if (!original.finishReason && again.tokens.length >= original.tokens.length) enough.abort();
    };
    progress();
    await again.generate(AbortSignal.any([signal, enough.signal]), progress);
    CSS.highlights?.delete("unconfirmed");
    if (again.finishReason || enough.signal.aborted) this.#judge(again);
    else this.#setVerdict(again.error ? "failed" : "stopped", again.error?.message ?? "The replay was stopped.");
    return { error: again.error, summary: this.#part(".verdict").textContent };
  }

  #judge(again) {
    const { tokens, fingerprints, finishReason } = this.reply;
    const shared = this.reply.sharedTokens(again);
    if (shared === tokens.length && (!finishReason || shared === again.tokens.length)) {
      const all = shared === 1 ? "token and probability" : `${shared} tokens and probabilities`;
      this.#setVerdict("same", `Identical. The replay has the same ${all}, bit for bit.`);
      return;
    }
    const [now] = again.fingerprints;
    const changed = [...fingerprints].some((fingerprint) => fingerprint !== now);
    const cause = changed ? ` The server has changed: its fingerprint is now ${now}.` : "";
    this.#setVerdict("different", `The replay differs from token ${shared + 1} on.${cause}`, again);
  }

  #setVerdict(kind = "", words = "", otherReply = null) {
    this.#part(".verdict").dataset.kind = kind;
    this.#part(".verdict").textContent = words;
    this.#part(".other-reply").textContent = otherReply?.text || otherReply?.reasoning;
  }

  /** Fades what the replay has not reached yet. */
  #fadeBeyond({ reasoning, text, tokens }) {
    const ranges = [
      rangeFrom(this.#part(".reasoning p").firstChild, reasoning.trim().length),
      rangeFrom(this.#part(".text").firstChild, text.length),
      rangeFrom(this.#part(".tokens"), tokens.length),
    ];
    CSS.highlights?.set("unconfirmed", new Highlight(...ranges));
  }

  #draw(running) {
    const { request, text, reasoning, tokens, fingerprints, finishReason, error } = this.reply;
    this.element.ariaBusy = String(running);
    this.element.classList.toggle("unanswered", !tokens.length);
    this.element.classList.toggle("continuable", tokens.length > 0 && finishReason !== "stop" && !this.#isFull());
    this.#part(".reasoning").hidden = !reasoning;
    update(this.#part(".reasoning p").firstChild, reasoning.trim());
    update(this.#part(".text").firstChild, text);
    this.#strip.draw(tokens);
    this.#part(".seed").textContent = request.seed;
    this.#part(".fingerprint").textContent = [...fingerprints].join(", then ");
    this.#part(".count").textContent = tokens.length;
    this.#part(".ending").textContent = running ? "" : this.#ending();
    this.#part(".error").textContent = running ? "" : error?.message;
  }

  #isFull() {
    return this.reply.contextUsed >= this.#contextLength;
  }

  #ending() {
    const { text, finishReason, error } = this.reply;
    if (!finishReason) return error ? "" : "Stopped.";
    if (finishReason !== "length") return text ? "" : "The reply has no text.";
    return this.#isFull() ? "Cut off: the context is full." : "Cut off at the token limit.";
  }

  async #toggleCurl() {
    this.#showCurl(this.#part(".curl").hidden);
    if (this.#part(".curl").hidden) return;
    const command = this.#part(".curl pre");
    command.textContent = asCurl(this.reply.request);
    try {
      await navigator.clipboard.writeText(command.textContent);
      this.#part(".curl figcaption").textContent = "Copied to the clipboard.";
    } catch {
      // Browsers give the clipboard only to pages on HTTPS or localhost.
      getSelection().selectAllChildren(command);
      this.#part(".curl figcaption").textContent = "Selected, for you to copy.";
    }
    this.#part(".curl").scrollIntoView({ block: "nearest" });
  }

  #showCurl(shown) {
    this.#part(".curl").hidden = !shown;
    this.button("curl").ariaExpanded = String(shown);
  }

  #part(selector) {
    return this.element.querySelector(selector);
  }
}

/** Appends where it can, so that a reader's selection survives. */
function update(textNode, text) {
  if (text.startsWith(textNode.data)) textNode.appendData(text.slice(textNode.length));
  else textNode.data = text;
}

function rangeFrom(node, offset) {
  const range = new Range();
  range.selectNodeContents(node);
  range.setStart(node, Math.min(offset, range.endOffset));
  return range;
}
