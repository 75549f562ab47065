// Calls to the server: a few at a time, and patient when it is busy.

const AT_ONCE = 4;
const PATIENCE = { health: 30, upload: 180 }; // Seconds. A full queue on a slow machine takes minutes.

/** A failure in words for the user. `remedy` is "retry", "key", or null if the same request would fail again. */
export class Problem extends Error {
  constructor(message, remedy = null) {
    super(message);
    this.remedy = remedy;
  }

  /** The browser's own messages are for programmers. */
  static of(error) {
    if (error instanceof Problem) return error;
    console.error(error);
    return new Problem("Something went wrong in the browser.", "retry");
  }
}

let key = "";
let askingHealth = null;
let running = 0;
const waiting = [];

export function useKey(value) {
  key = value;
}

/** Photos that are added together share one request. */
export function health() {
  askingHealth ??= within(PATIENCE.health, (signal) => send("health", { signal })).finally(() => (askingHealth = null));
  return askingHealth;
}

export function checkKey() {
  return within(PATIENCE.health, (signal) => send("v1/models", { signal }));
}

/** GET, or POST a Blob as it is and anything else as JSON. */
export function call(route, content) {
  const body = content instanceof Blob ? content : new Blob([JSON.stringify(content)], { type: "application/json" });
  return within(PATIENCE.health, (signal) => send(route, content ? { method: "POST", body, signal } : { signal }));
}

/** POST a photo, and return the answer as an object or, for an image, as a Blob. */
export async function upload(route, photo, { signal: cancelled, onBusy }) {
  const untilAdmitted = async (signal) => {
    for (;;) {
      try {
        return await send(route, { method: "POST", body: photo, signal });
      } catch (error) {
        if (!error.retryAfter) throw error;
        onBusy();
        await new Promise((resolve) => setTimeout(resolve, 1000 * error.retryAfter));
        if (signal.aborted) throw new Problem("The server is still busy with other photos.", "retry");
      }
    }
  };
  if (running < AT_ONCE) running++;
  else await new Promise((resolve) => waiting.push(resolve));
  try {
    return await within(PATIENCE.upload, untilAdmitted, cancelled);
  } finally {
    const next = waiting.shift();
    if (next) next();
    else running--;
  }
}

/** A browser reads a file only when it is used, and by then it may be gone. */
export async function firstBytes(file) {
  try {
    return new Uint8Array(await file.slice(0, 4).arrayBuffer());
  } catch {
    throw new Problem("The file was moved, renamed or changed after it was chosen, or may not be read. Add it again.");
  }
}

async function within(seconds, work, cancelled) {
  cancelled?.throwIfAborted();
  const controller = new AbortController();
  cancelled?.addEventListener("abort", () => controller.abort());
  const late = new Problem(`The server did not answer within ${seconds} seconds.`, "retry");
  const timer = setTimeout(() => controller.abort(late), 1000 * seconds);
  try {
    return await work(controller.signal);
  } finally {
    clearTimeout(timer);
  }
}

async function send(route, options) {
  let response, content;
  try {
    response = await fetch(route, { ...options, headers: key ? { Authorization: `Bearer ${key}` } : {} });
    content = await response.blob();
  } catch {
    options.signal.throwIfAborted();
    if (options.body) await firstBytes(options.body); // A lost file fails just as a lost server does.
    throw new Problem("The server cannot be reached. Is raincap still running?", "retry");
  }
  if (response.ok && content.type.startsWith("image/")) return content;
  const answer = await content.text().then(JSON.parse).catch(() => null); // A proxy may answer with a page.
  if (response.ok && answer) return answer;
  if (response.status === 401) throw new Problem("The API key is missing or wrong. Enter it at the top.", "key");
  const message = answer?.error?.message ?? `The server gave an unexpected answer (${response.status}).`;
  const passing = (response.status >= 500 && response.status !== 501) || [200, 408, 429].includes(response.status);
  const cause = message.replace(/^the request's body: /, "Cannot read this file: ");
  const problem = new Problem(cause, passing ? "retry" : null);
  problem.retryAfter = Number(response.headers.get("Retry-After"));
  throw problem;
}
