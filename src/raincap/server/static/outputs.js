// Ways for a result to leave the page, and for a message to reach the user.

import { Problem } from "./api.js";
import { make } from "./parts.js";

/** Show an error where it is in view, until it is dismissed or replaced. */
export function notify(text) {
  document.getElementById("notice").textContent = text;
}

export function whenPressed(button, action) {
  button.onclick = async () => {
    notify("");
    try {
      await action();
    } catch (error) {
      notify(Problem.of(error).message);
    }
  };
}

/** Tell a screen reader. */
export function announce(text) {
  const line = make("p", text);
  document.getElementById("announcements").append(line);
  setTimeout(() => line.remove(), 20_000);
}

/** `button` says for a moment that it is done. */
export async function copy(text, button) {
  const copied = await navigator.clipboard?.writeText(text).then(() => true, () => false);
  if (!copied && !copyTheOldWay(text)) throw new Problem("The browser did not allow copying.");
  announce("Copied.");
  button.dataset.label ??= button.textContent;
  button.textContent = "Copied";
  setTimeout(() => (button.textContent = button.dataset.label), 2000);
}

/** Over plain HTTP, as from a phone, browsers have no other. */
function copyTheOldWay(text) {
  const holder = make("pre", text, "unseen");
  (document.querySelector("dialog[open]") ?? document.body).append(holder); // What is behind a dialog cannot be selected.
  getSelection().selectAllChildren(holder);
  const copied = document.execCommand("copy");
  holder.remove();
  return copied;
}

const stems = new Set();

/** For downloads. Every pasted photo is called image.png, and a.jpg may come with a.png. */
export function uniqueStem(name) {
  const plain = name.replace(/\.[^./]*$/, "").replaceAll("/", "_") || "photo";
  let stem = plain;
  for (let number = 2; stems.has(stem.toLowerCase()); number++) stem = `${plain}-${number}`;
  stems.add(stem.toLowerCase());
  return stem;
}

export function download(blob, name) {
  const link = Object.assign(document.createElement("a"), { href: URL.createObjectURL(blob), download: name });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

export function speak(text) {
  return new Promise((resolve, reject) => {
    const fail = () => reject(new Problem("This browser has no English voice on the device to read with."));
    // Some voices send the text to their maker. A browser that lists none yet uses the system's.
    const voices = window.speechSynthesis?.getVoices();
    const local = voices?.filter((voice) => voice.localService && voice.lang.startsWith("en"));
    if (!voices || (voices.length && !local.length)) return fail();
    const utterance = new SpeechSynthesisUtterance(text);
    utterance.lang = "en";
    utterance.voice = local.find((voice) => voice.default) ?? local[0] ?? null;
    utterance.onend = resolve;
    utterance.onerror = ({ error }) => (["interrupted", "canceled"].includes(error) ? resolve() : fail());
    speechSynthesis.cancel();
    speechSynthesis.speak(utterance);
  });
}

window.speechSynthesis?.getVoices(); // The first call only starts loading the list.
