// A reply's state, and how it is generated, continued and compared with its replay. Nothing here draws.

import { streamChat } from "./api.js";

// These fields change what is reported of a reply, and never the reply.
const DETAILS = {
  return_token_ids: true,
  logprobs: true,
  top_logprobs: 5,
  stream_options: { include_usage: true, continuous_usage_stats: true },
};

export class Reply {
  text = "";
  reasoning = "";
  /** The server's logprob entries, each with its `id` and the `characters` that it completes. */
  tokens = [];
  /** More than one only if the server changed before the reply was continued. */
  fingerprints = new Set();
  /** Null while the reply runs, and after a stop or a failure. */
  finishReason = null;
  /** The prompt's tokens and the reply's. */
  contextUsed = 0;
  error = null;

  #decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  #reasoningTokens = 0;
  #reasoningCapped = false;
  #firstLimit = null;

  /** `request` is kept such that sending it alone gives this whole reply, even after `generate` has continued it. */
  constructor(request) {
    this.request = { ...request };
  }

  /** Streams the reply from where it stands, and calls `onChunk` as it grows. A failure is left in `error`. */
  async generate(signal, onChunk) {
    if (this.finishReason === "length") this.#liftLimit();
    this.finishReason = this.error = null;
    const earlierReasoning = this.#reasoningTokens;
    const request = { ...this.request, ...DETAILS, completion_token_ids: this.tokens.map((token) => token.id) };
    try {
      for await (const { choices, usage, system_fingerprint } of streamChat(request, signal)) {
        this.fingerprints.add(system_fingerprint);
        this.contextUsed = usage.total_tokens;
        this.#reasoningTokens = earlierReasoning + usage.completion_tokens_details.reasoning_tokens;
        choices.forEach((choice) => this.#add(choice));
        onChunk();
      }
    } catch (error) {
      if (!signal.aborted) this.error = error;
    }
  }

  /** How many tokens, from the first, have the same id and exactly the same logprob in `other`. */
  sharedTokens(other) {
    const differs = (token, at) => token.id !== other.tokens[at]?.id || token.logprob !== other.tokens[at].logprob;
    const first = this.tokens.findIndex(differs);
    return first < 0 ? this.tokens.length : first;
  }

  #add({ delta, token_ids, logprobs, seed, finish_reason, reasoning_capped }) {
    this.request.seed = seed;
    this.text += delta.content ?? "";
    this.reasoning += delta.reasoning ?? "";
    logprobs.content.forEach((entry, at) => {
      const characters = this.#decoder.decode(Uint8Array.from(entry.bytes), { stream: true });
      this.tokens.push({ ...entry, id: token_ids[at], characters });
    });
    this.finishReason = finish_reason;
    this.#reasoningCapped ||= reasoning_capped;
  }

  /** Makes room for as many tokens again as the first cut allowed. */
  #liftLimit() {
    this.#firstLimit ??= this.tokens.length;
    this.request.max_tokens = this.tokens.length + this.#firstLimit;
    // The default budget is a share of max_tokens. If it grew too, a replay would reason for longer.
    if (this.#reasoningCapped) this.request.reasoning_max_tokens ??= this.#reasoningTokens;
    // A cut inside a character ends in U+FFFD, and the continuation sends that character whole.
    if (this.#endsInsideCharacter()) {
      const part = this.text ? "text" : "reasoning";
      this[part] = this[part].replace(/\ufffd$/, "");
    }
  }

  #endsInsideCharacter() {
    const decoder = new TextDecoder();
    decoder.decode(Uint8Array.from(this.tokens.slice(-3).flatMap((token) => token.bytes)), { stream: true });
    return decoder.decode() !== "";
  }
}
