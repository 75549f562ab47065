// Calls to the server: a few at a time, and patient when it is busy.

const AT_ONCE = 4;
const TRIES = 5;

let key = "";
let running = 0;
const waiting = [];

export function useKey(value) {
  key = value;
}

export async function health() {
  return (await send("health")).json();
}

export async function checkKey() {
  await send("v1/models");
}

/** POST a photo, and return the answer as an object or, for an image, as a Blob. */
export async function upload(route, photo, { signal, onBusy }) {
  if (running < AT_ONCE) running++;
  else await new Promise((resolve) => waiting.push(resolve));
  try {
    for (let tries = 1; ; tries++) {
      try {
        const response = await send(route, { method: "POST", body: photo, signal });
        return await (response.headers.get("Content-Type").startsWith("image/") ? response.blob() : response.json());
      } catch (error) {
        if (!error.retryAfter || tries === TRIES) throw error;
        onBusy();
        await new Promise((resolve) => setTimeout(resolve, 1000 * error.retryAfter));
      }
    }
  } finally {
    const next = waiting.shift();
    if (next) next();
    else running--;
  }
}

async function send(route, options = {}) {
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const response = await fetch(route, { ...options, headers }).catch(() => {
    throw new Error("The server cannot be reached. Is raincap serve still running?");
  });
  if (response.ok) return response;
  if (response.status === 401) throw new Error("The API key is missing or wrong. Enter it at the top of the page.");
  const problem = await response.json().catch(() => null);
  const message = problem?.error?.message ?? `The server answered ${response.status}.`;
  const error = new Error(message.replace(/^the request's body: /, "Cannot read this file: "));
  error.retryAfter = Number(response.headers.get("Retry-After"));
  throw error;
}
