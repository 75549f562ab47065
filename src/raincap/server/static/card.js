// One photo: its caption, and the questions about it.

import { Problem, firstBytes, health } from "./api.js";
import { Extras } from "./extras.js";
import { showFindings } from "./findings.js";
import { announce, copy, download, speak, uniqueStem, whenPressed } from "./outputs.js";
import { fromTemplate, isInView, showImage } from "./parts.js";
import { Task } from "./task.js";
import { answerInWords, trustInWords, withDoubt } from "./words.js";

/** Its element sends "changed" when work starts or ends, and "removed". */
export class Card {
  result = null;
  questions = []; // each with its words, element and task

  /** The caption of a photo that came `alone` is announced without its name. */
  constructor({ file, name }, alone) {
    const { element, parts } = Object.assign(this, fromTemplate("card"), { file, name, alone, stem: uniqueStem(name) });
    parts.name.append(...name.match(/[^_./]*[_./]?/g).flatMap((piece) => [piece, document.createElement("wbr")]));
    element.setAttribute("aria-label", name);
    parts.remove.setAttribute("aria-label", `Remove ${name}`);
    this.task = new Task(parts.captioning, name, parts.name);
    this.extras = new Extras(this);

    whenPressed(parts.remove, () => this.remove());
    whenPressed(parts.speak, () => speak(this.spoken));
    whenPressed(parts.copy, () => copy(withDoubt(this.result), parts.copy));
    whenPressed(parts.saveCaption, () => download(new Blob([`${withDoubt(this.result)}\n`]), `${this.stem}.txt`));
    parts.asking.onsubmit = (event) => (event.preventDefault(), this.answer(parts.question.value.trim()));
  }

  get tasks() {
    return [this, this.extras, ...this.questions].map(({ task }) => task);
  }

  get spoken() {
    return `${this.result.caption} ${trustInWords(this.result)}`;
  }

  /** As `raincap caption` writes them, and with any doubt. */
  get rows() {
    const fields = this.result ?? { error: this.task.problem?.message ?? "Not captioned yet." };
    return [{ path: this.name, ...fields }, ...this.extras.rows];
  }

  run() {
    return this.task.run("Captioning…", async (ask) => {
      const server = await health();
      if (this.file.size > server.max_body) {
        throw new Problem(`The file is larger than this server's limit of ${server.max_body / 1e6} MB.`);
      }
      if (!this.result) this.show(await ask("caption", this.file));
      showImage(this.parts.photo, await this.viewable(ask));
      this.parts.picture.hidden = false;
    });
  }

  show(result) {
    const isWatched = this.element.contains(document.activeElement) && isInView(this.element);
    this.result = result;
    showFindings(this.parts, result);
    this.parts.extras.hidden = result.blank; // Restoring it, with or without rain, would invent a picture.
    announce(this.alone ? this.spoken : `${this.name}: ${this.spoken}`);
    if (isWatched) this.parts.said.scrollIntoView({ block: "nearest" });
  }

  /** Only a JPEG looks the same in every browser as to the model. Others may be unknown to it, or shown unturned. */
  async viewable(ask) {
    return (this.picture ??= (await isSoundJpeg(this.file)) ? this.file : await ask("rain?strength=0", this.file));
  }

  /** Each question keeps a line of its own, just above the form, where a phone's keyboard does not hide it. */
  answer(words) {
    if (!words) return;
    const failed = this.questions.find((each) => each.words === words && each.task.problem);
    const { element, parts } = fromTemplate("question");
    const task = new Task(parts.answering, this.name, parts.asked);
    failed?.element.remove();
    this.questions = [...this.questions.filter((each) => each !== failed), { words, element, task }];
    parts.asked.textContent = words;
    this.parts.answers.append(element);
    this.parts.asking.reset();
    const reveal = () => [this.parts.asking, element].forEach((each) => each.scrollIntoView({ block: "nearest" }));
    task.run("Asking…", async (ask) => {
      const result = await ask(`caption?${new URLSearchParams({ prompt: words })}`, this.file);
      parts.answer.textContent = answerInWords(result);
      announce(`${words} ${parts.answer.textContent}`);
      if (isInView(element)) reveal();
    });
    reveal();
  }

  remove() {
    for (const task of this.tasks) task.abort();
    this.extras.close();
    showImage(this.parts.photo, null);
    const neighbour = this.element.nextElementSibling ?? this.element.previousElementSibling;
    (neighbour?.querySelector("h2") ?? document.getElementById("choose")).focus();
    this.element.remove();
    this.element.dispatchEvent(new Event("removed"));
    announce(`Removed ${this.name}.`);
  }
}

async function isSoundJpeg(file) {
  const [first, second] = await firstBytes(file);
  if (first !== 0xff || second !== 0xd8) return false;
  const image = Object.assign(new Image(), { src: URL.createObjectURL(file) });
  const { type } = await new Promise((resolve) => (image.onload = image.onerror = resolve));
  URL.revokeObjectURL(image.src);
  return type === "load";
}
