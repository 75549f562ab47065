// What a card offers after the caption: the restored photo, the plain captioner's sentence, and added rain.

import { health } from "./api.js";
import { announce, download, whenPressed } from "./outputs.js";
import { isInView, showImage } from "./parts.js";
import { Task } from "./task.js";
import { withDoubt } from "./words.js";

const SETTLE = 350; // Milliseconds. The arrow keys change a slider many times in a row.

/** Nothing is asked for until it is opened, so that captions never wait for it. */
export class Extras {
  shown = { strength: 0 }; // and picture, rainy (the result with rain added), plain, restored
  strength = null; // the latest asked for

  constructor(card) {
    const { parts } = Object.assign(this, { card, parts: card.parts });
    this.task = new Task(parts.comparing, card.name, parts.strength);
    this.task.element.addEventListener("changed", () => this.task.problem && this.setStrength(this.shown.strength));
    parts.extras.ontoggle = () => {
      if (this.strength === null) this.run(0);
      this.reveal();
    };
    parts.before.onload = () => this.reveal();
    whenPressed(parts.saveRestored, () => download(this.shown.restored, `${this.stem}.restored.png`));
    whenPressed(parts.saveRainy, () => download(this.shown.picture, `${this.stem}.png`));
    whenSlid(parts.split, () => this.showSplit());
    whenSlid(parts.strength, () => this.showStrength());
    parts.strength.onchange = () => {
      clearTimeout(this.timer);
      const strength = Number(parts.strength.value);
      this.timer = setTimeout(() => strength === this.strength || this.run(strength), SETTLE);
    };
  }

  get stem() {
    return this.shown.strength ? `${this.card.stem}.rain${this.shown.strength}` : this.card.stem;
  }

  /** The photo with rain added is another photo, with a row of its own. */
  get rows() {
    return this.shown.rainy ? [{ path: `${this.stem}.png`, ...this.shown.rainy }] : [];
  }

  /** What is shown is replaced only once all of it has come. */
  run(strength) {
    return this.task.run(strength ? "Adding rain…" : "Restoring…", async (ask) => {
      this.setStrength(strength);
      const server = await health();
      const photo = strength ? await ask(`rain?strength=${strength / 100}`, this.card.file) : this.card.file;
      const [picture, rainy, plain, restored] = await Promise.all([
        strength ? photo : this.card.viewable(ask),
        strength ? ask("caption", photo) : null,
        ask("caption?method=plain", photo),
        server.restorer ? ask("derain", photo) : null,
      ]);
      this.show({ strength, picture, rainy, plain, restored: rainy?.blank ? null : restored });
      if (rainy) announce(`With ${strength}% rain added: ${withDoubt(rainy)}`);
    });
  }

  show(found) {
    const { parts } = this;
    const { strength, picture, rainy, plain, restored } = (this.shown = found);
    showImage(parts.before, picture);
    showImage(parts.restored, restored);
    parts.compared.hidden = !picture;
    parts.overlay.hidden = parts.saveRestored.hidden = !restored;
    parts.withRain.hidden = parts.saveRainy.hidden = !strength;
    parts.rainy.textContent = rainy ? withDoubt(rainy) : "";
    parts.plain.textContent = plain ? withDoubt(plain) : "";
  }

  /** Only for a reader who is still here. */
  reveal() {
    if (isInView(this.parts.extras)) this.parts.extras.scrollIntoView({ block: "nearest" });
  }

  showSplit() {
    const { split, compare } = this.parts;
    compare.style.setProperty("--split", `${split.value}%`);
    split.setAttribute("aria-valuetext", `${100 - split.value}% restored`);
  }

  setStrength(strength) {
    this.parts.strength.value = this.strength = strength;
    this.showStrength();
  }

  showStrength() {
    const { strength, strengthText } = this.parts;
    strengthText.textContent = strength.value === "0" ? "none" : `${strength.value}%`;
    strength.setAttribute("aria-valuetext", strengthText.textContent);
  }

  close() {
    clearTimeout(this.timer);
    this.show({});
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
