// Ways for a result to leave the page.

/** Tell a screen reader. */
export function announce(text) {
  const line = Object.assign(document.createElement("p"), { textContent: text });
  document.getElementById("announcements").append(line);
  setTimeout(() => line.remove(), 20_000);
}

export async function copy(element) {
  if (navigator.clipboard) return navigator.clipboard.writeText(element.textContent);
  // Over plain HTTP, as from a phone, browsers have only the old way.
  getSelection().selectAllChildren(element);
  if (!document.execCommand("copy")) throw new Error("The browser did not allow copying.");
}

export function download(blob, name) {
  const link = Object.assign(document.createElement("a"), { href: URL.createObjectURL(blob), download: name });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

export function speak(text) {
  return new Promise((resolve, reject) => {
    const fail = () => reject(new Error("This browser has no English voice on the device to read with."));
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
