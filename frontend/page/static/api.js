// The server's API, as any client sees it.

const CHAT = "v1/chat/completions";
// Seeds have 64 bits, more than a JavaScript number holds. So they are strings here, and numbers in JSON.
const SEED_AS_NUMBER = /("seed":)(-?\d+)/;
const SEED_AS_STRING = /("seed": ?)"(-?\d+)"/;

let key = "";

export class ServerError extends Error {
  constructor(message, status = null, param = null) {
    super(message);
    Object.assign(this, { status, param });
  }
}

export function useKey(value) {
  key = value;
}

export async function fetchModel() {
  const response = await call("v1/models");
  return (await response.json()).data[0];
}

/** Yields the chunks of a streamed chat completion. */
export async function* streamChat(request, signal) {
  const response = await call(CHAT, { method: "POST", body: toJson({ ...request, stream: true }), signal });
  for await (const data of events(response)) {
    if (data === "[DONE]") return;
    const chunk = JSON.parse(data.replace(SEED_AS_NUMBER, '$1"$2"'));
    if (chunk.error) throw new ServerError(chunk.error.message, null, chunk.error.param);
    yield chunk;
  }
  throw new ServerError("The connection to the server was lost.");
}

/** The shell expands nothing in a quoted here-document, and no line of JSON can end it. */
export function asCurl(request) {
  const options = [
    `curl '${url(CHAT).replaceAll("'", "%27")}'`,
    ...(key ? ['-H "Authorization: Bearer $API_KEY"'] : []),
    "-H 'Content-Type: application/json' --data-binary @- <<'JSON'",
  ];
  return `${options.join(" \\\n  ")}\n${toJson(request, 2)}\nJSON\n`;
}

/** Relative to the page, so that it works under a route prefix. */
function url(path) {
  return new URL(path, location.origin + location.pathname).href;
}

function toJson(request, indent = 0) {
  return JSON.stringify(request, null, indent).replace(SEED_AS_STRING, "$1$2");
}

async function call(path, options = {}) {
  // A header is a string of bytes, and the server reads a key's as UTF-8.
  const headers = key ? { authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}` } : {};
  const response = await fetch(url(path), { ...options, headers }).catch(() => {
    throw new ServerError("The server cannot be reached.");
  });
  if (!response.ok) throw await refusal(response);
  return response;
}

async function refusal(response) {
  const body = await response.json().catch(() => null); // a proxy's error may not be JSON
  const message = body?.error?.message ?? `The server answered with status ${response.status}.`;
  return new ServerError(message, response.status, body?.error?.param);
}

/** Yields the data of each server-sent event, until the connection ends or breaks. */
async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    yield* lines.filter((line) => line.startsWith("data: ")).map((line) => line.slice("data: ".length));
  }
}
