// One photo and all that is shown about it. Names and captions only ever go in as text.

import { health, upload } from "./api.js";
import { announce, copy, download, speak } from "./outputs.js";

const SETTLE = 350; // Milliseconds. The arrow keys change a slider many times in a row.

export class Card {
  constructor(file) {
    this.file = file;
    this.element = document.getElementById("card").content.firstElementChild.cloneNode(true);
    const named = [...this.element.querySelectorAll("[data-part]")];
    const parts = (this.parts = Object.fromEntries(named.map((each) => [each.dataset.part, each])));
    parts.name.textContent = file.name;
    this.element.setAttribute("aria-label", file.name);
    parts.remove.setAttribute("aria-label", `Remove ${file.name}`);

    const stem = file.name.replace(/\.[^.]*$/, "");
    const actions = {
      remove: () => this.remove(),
      retry: () => (parts.name.focus(), this.run()),
      copy: () => this.copyCaption(),
      speak: () => speak(parts.ours.textContent),
      saveCaption: () => download(new Blob([`${parts.ours.textContent}\n`], { type: "text/plain" }), `${stem}.txt`),
      saveRestored: () => download(this.restored, `${stem}.restored.png`),
      saveRainy: () => download(this.rainy, `${stem}.rainy.png`),
    };
    for (const [name, action] of Object.entries(actions)) {
      parts[name].onclick = () => Promise.resolve(action()).catch((error) => this.fail(error, { retry: false }));
    }
    parts.split.oninput = () => this.showSplit();
    parts.strength.oninput = () => this.showStrength();
    parts.strength.onchange = () => {
      clearTimeout(this.timer);
      this.timer = setTimeout(() => this.run(), SETTLE);
    };
    this.showSplit();
    this.showStrength();
  }

  /** Ask for everything again. Whatever an earlier run still waits for is dropped. */
  async run() {
    this.controller?.abort();
    const controller = (this.controller = new AbortController());
    const { parts } = this;
    const onBusy = () => (parts.step.textContent = "The server is busy. Waiting…");
    const ask = async (route, photo) => {
      const answer = await upload(route, photo, { signal: controller.signal, onBusy });
      controller.signal.throwIfAborted();
      return answer;
    };
    const strength = parts.strength.value / 100;
    this.reset(strength ? "Adding rain…" : "Captioning…");
    try {
      const server = await health();
      if (this.file.size > server.max_body) {
        throw new Error(`The file is larger than this server's limit of ${server.max_body / 1e6} MB.`);
      }
      const photo = strength ? await ask(`rain?strength=${strength}`, this.file) : this.file;
      // Browsers cannot show every format that the server reads, such as TIFF and HEIC.
      await show(parts.rainy, photo, controller).catch(async () => {
        await show(parts.rainy, await ask("rain?strength=0", photo), controller);
      });
      this.rainy = photo;
      parts.picture.hidden = parts.findings.hidden = false;
      parts.saveRainy.hidden = !strength;
      parts.step.textContent = "Captioning…";
      await this.track([
        ask("caption", photo).then((result) => this.showCaption(result)),
        server.restorer && ask("derain", photo).then((restored) => this.showRestored(restored, controller)),
        ask("caption?method=plain", photo).then((result) => (parts.plain.textContent = result.caption)),
      ]);
    } catch (error) {
      if (controller.signal.aborted) return;
      controller.abort();
      this.fail(error, { retry: true });
    }
    if (this.controller !== controller) return;
    parts.working.hidden = true;
    this.element.classList.remove("busy");
  }

  reset(step) {
    const { parts } = this;
    this.failed = false;
    this.element.classList.add("busy");
    parts.step.textContent = step;
    parts.working.querySelector("progress").removeAttribute("value");
    parts.working.hidden = false;
    parts.failure.hidden = parts.overlay.hidden = parts.blank.hidden = parts.saveRainy.hidden = true;
    parts.picture.hidden = parts.findings.hidden = !this.rainy;
    parts.plain.textContent = parts.ours.textContent = parts.error.textContent = "";
    for (const name of ["copy", "speak", "saveCaption", "saveRestored"]) parts[name].disabled = true;
    for (const name of ["visibility", "confidence"]) this.showGauge(name, null, "…");
  }

  track(steps) {
    const bar = this.parts.working.querySelector("progress");
    return Promise.all(steps.filter(Boolean).map((step) => step.then(() => (bar.value += 1))));
  }

  showCaption({ caption, visibility, confidence, blank }) {
    const { parts } = this;
    parts.ours.textContent = caption;
    parts.blank.hidden = !blank;
    this.showGauge("visibility", visibility);
    this.showGauge("confidence", confidence);
    for (const name of ["copy", "speak", "saveCaption"]) parts[name].disabled = false;
    announce(`${this.file.name}: ${caption}`);
  }

  async showRestored(restored, controller) {
    await show(this.parts.restored, restored, controller);
    this.restored = restored;
    this.parts.overlay.hidden = this.parts.saveRestored.disabled = false;
  }

  showGauge(name, share, otherwise = "unknown") {
    this.parts[name].textContent = share === null ? otherwise : `${Math.round(100 * share)}%`;
    this.parts[`${name}Bar`].style.setProperty("--share", share ?? 0);
  }

  showSplit() {
    const { split, compare } = this.parts;
    compare.style.setProperty("--split", `${split.value}%`);
    split.setAttribute("aria-valuetext", `${100 - split.value}% restored`);
  }

  showStrength() {
    const { strength, strengthText } = this.parts;
    strengthText.textContent = strength.value === "0" ? "none" : `${strength.value}%`;
    strength.setAttribute("aria-valuetext", strengthText.textContent);
  }

  async copyCaption() {
    await copy(this.parts.ours);
    announce("Caption copied.");
    this.parts.copy.textContent = "Copied";
    setTimeout(() => (this.parts.copy.textContent = "Copy caption"), 2000);
  }

  fail(error, { retry }) {
    this.failed ||= retry;
    this.parts.failure.hidden = false;
    this.parts.retry.hidden = !this.failed;
    this.parts.error.textContent = error.message;
  }

  remove() {
    clearTimeout(this.timer);
    this.controller.abort();
    for (const image of [this.parts.rainy, this.parts.restored]) URL.revokeObjectURL(image.src);
    const neighbour = this.element.nextElementSibling ?? this.element.previousElementSibling;
    (neighbour?.querySelector("h2") ?? document.getElementById("choose")).focus();
    this.element.dispatchEvent(new Event("removed"));
    this.element.remove();
    announce(`Removed ${this.file.name}.`);
  }
}

async function show(image, blob, { signal }) {
  signal.throwIfAborted();
  URL.revokeObjectURL(image.src);
  await new Promise((resolve, reject) => {
    image.onload = resolve;
    image.onerror = () => reject(new Error("This browser cannot show the image."));
    image.src = URL.createObjectURL(blob);
  });
  signal.throwIfAborted();
}
