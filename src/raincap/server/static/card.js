// One photo: its controls, and its requests to the server.

import { Problem, firstBytes, health, upload } from "./api.js";
import { answerInWords, showFindings } from "./findings.js";
import { announce, copy, download, notify, speak, uniqueStem, whenPressed } from "./outputs.js";

const SETTLE = 350; // Milliseconds. The arrow keys change a slider many times in a row.

/** Its element sends "changed" when work starts or ends, and "removed". */
export class Card {
  shown = {}; // strength, photo, picture, ours, plain, restored
  strength = 0; // the latest asked for
  problem = null;

  constructor({ file, name }) {
    Object.assign(this, { file, name, stem: uniqueStem(name) });
    this.element = document.getElementById("card").content.firstElementChild.cloneNode(true);
    const named = [...this.element.querySelectorAll("[data-part]")];
    const parts = (this.parts = Object.fromEntries(named.map((each) => [each.dataset.part, each])));
    parts.name.append(...name.match(/[^_./]*[_./]?/g).flatMap((piece) => [piece, document.createElement("wbr")]));
    this.element.setAttribute("aria-label", name);
    parts.remove.setAttribute("aria-label", `Remove ${name}`);

    const actions = {
      remove: () => this.remove(),
      cancel: () => (parts.name.focus(), this.stop(new Problem("Cancelled.", "retry"))),
      retry: () => (parts.name.focus(), this.retry()),
      copy: () => copy(this.shown.ours.caption, parts.copy),
      speak: () => speak(this.shown.ours.caption),
      saveCaption: () => download(new Blob([`${this.shown.ours.caption}\n`]), `${this.shownStem}.txt`),
      saveRestored: () => download(this.shown.restored, `${this.shownStem}.restored.png`),
      saveRainy: () => download(this.shown.photo, `${this.shownStem}.png`),
    };
    for (const [part, action] of Object.entries(actions)) whenPressed(parts[part], action);
    parts.asking.onsubmit = (event) => (event.preventDefault(), this.answer(parts.question.value.trim()));
    whenSlid(parts.split, () => this.showSplit());
    whenSlid(parts.strength, () => this.showStrength());
    parts.strength.onchange = () => {
      clearTimeout(this.timer);
      this.timer = setTimeout(() => Number(parts.strength.value) === this.strength || this.run(), SETTLE);
    };
    this.show({});
  }

  get shownStem() {
    return this.shown.strength ? `${this.stem}.rain${this.shown.strength}` : this.stem;
  }

  /** As `raincap caption` writes it. A caption of the photo with rain added goes under that photo's name. */
  get row() {
    const path = this.shown.strength ? `${this.shownStem}.png` : this.name;
    if (!this.shown.ours) return { path, error: this.problem?.message ?? "Not captioned yet." };
    const { doubt, ...fields } = this.shown.ours;
    return { path, ...fields };
  }

  /** Ask for everything. The first results are shown as they come; later ones replace them only once complete. */
  run() {
    const strength = (this.strength = Number(this.parts.strength.value));
    return this.attempt(strength ? "Adding rain…" : "Captioning…", async (ask, signal) => {
      const server = await health();
      if (this.file.size > server.max_body) {
        throw new Problem(`The file is larger than this server's limit of ${server.max_body / 1e6} MB.`);
      }
      const photo = strength ? await ask(`rain?strength=${strength / 100}`, this.file) : this.file;
      const original = async () => (this.original ??= await ask("caption", this.file));
      // Rain on a blank frame gives the model streaks to guess from.
      const subject = strength && !(await original()).blank ? photo : this.file;
      signal.throwIfAborted();
      this.parts.step.textContent = "Captioning…";
      const steps = Object.entries({
        picture: strength ? photo : viewable(photo, ask),
        ours: subject === this.file ? original() : ask("caption", subject),
        restored: server.restorer ? ask("derain", photo) : null,
        plain: ask("caption?method=plain", subject),
      });
      const found = { strength, photo };
      const first = !this.shown.ours;
      const arrivals = steps.map(async ([name, step]) => {
        found[name] = await step;
        signal.throwIfAborted();
        this.parts.progress.value += 1 / steps.length;
        if (first) this.show(found);
      });
      await Promise.all(arrivals);
      this.show(found);
      const warning = this.parts.doubt.hidden ? "" : this.parts.doubt.textContent;
      announce(`${this.name}: ${found.ours.caption} ${warning}`);
    });
  }

  answer(question) {
    if (!question) return;
    this.parts.answer.textContent = "";
    this.parts.strength.value = this.strength = this.shown.strength; // They differ if adding rain failed.
    this.showStrength();
    this.parts.question.focus(); // The button is about to be disabled.
    return this.attempt("Asking…", async (ask) => {
      const subject = this.shown.ours.blank ? this.file : this.shown.photo;
      const result = await ask(`caption?${new URLSearchParams({ prompt: question })}`, subject);
      this.parts.answer.textContent = answerInWords(result);
    });
  }

  /** Do `work`, which `retry` then repeats. Whatever earlier work still waits for is dropped. */
  async attempt(step, work) {
    this.controller?.abort();
    const { signal } = (this.controller = new AbortController());
    const onBusy = () => (this.parts.step.textContent = "The server is busy. Waiting…");
    const ask = async (route, photo) => {
      const answer = await upload(route, photo, { signal, onBusy });
      signal.throwIfAborted();
      return answer;
    };
    this.retry = () => this.attempt(step, work);
    this.parts.step.textContent = step;
    this.parts.progress.removeAttribute("value");
    this.showState(true, null);
    const problem = await work(ask, signal).then(() => null, (error) => signal.aborted || Problem.of(error));
    if (signal.aborted) return;
    this.stop(problem);
    if (problem && problem.remedy !== "key") this.pointOut();
  }

  stop(problem) {
    this.controller.abort();
    this.showState(false, problem);
  }

  /** Bring the error into view, but never pull the reader away from another photo. */
  pointOut() {
    const { top, bottom } = this.element.getBoundingClientRect();
    if (bottom > 0 && top < innerHeight) this.parts.failure.scrollIntoView({ block: "nearest" });
    else notify(`${this.name}: ${this.problem.message}`);
  }

  show(found) {
    if (found.photo !== this.shown.photo) this.parts.answer.textContent = "";
    this.shown = found;
    this.parts.saveRainy.hidden = !found.strength;
    showFindings(this.parts, found);
  }

  showState(busy, problem) {
    const { parts } = this;
    this.problem = problem;
    this.element.classList.toggle("busy", busy);
    parts.working.hidden = !busy;
    parts.ask.disabled = busy || !this.shown.ours;
    parts.failure.hidden = !problem;
    parts.retry.hidden = problem?.remedy !== "retry";
    parts.error.textContent = problem?.message ?? "";
    this.element.dispatchEvent(new Event("changed"));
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

  remove() {
    clearTimeout(this.timer);
    this.controller.abort();
    this.show({});
    const neighbour = this.element.nextElementSibling ?? this.element.previousElementSibling;
    (neighbour?.querySelector("h2") ?? document.getElementById("choose")).focus();
    this.element.remove();
    this.element.dispatchEvent(new Event("removed"));
    announce(`Removed ${this.name}.`);
  }
}

/** A finger moves a slider as it lands. If it then scrolls the page instead, the slider goes back. */
function whenSlid(slider, show) {
  let before;
  slider.oninput = show;
  slider.onpointerdown = () => (before = slider.value);
  slider.onpointercancel = () => ((slider.value = before), show());
  show();
}

/** Only a JPEG looks the same in every browser as to the model. Others may be unknown to it, or shown unturned. */
async function viewable(file, ask) {
  const [first, second] = await firstBytes(file);
  const isJpeg = first === 0xff && second === 0xd8;
  return isJpeg && (await loads(file)) ? file : ask("rain?strength=0", file);
}

async function loads(file) {
  const image = Object.assign(new Image(), { src: URL.createObjectURL(file) });
  const { type } = await new Promise((resolve) => (image.onload = image.onerror = resolve));
  URL.revokeObjectURL(image.src);
  return type === "load";
}
