// One piece of work for the server. Its progress, its error and its Try again stand where its result will.

import { Problem, upload } from "./api.js";
import { notify, whenPressed } from "./outputs.js";
import { fromTemplate, isInView } from "./parts.js";

/** Its element sends "changed", which bubbles, when work starts or ends. */
export class Task {
  problem = null;

  /** `name` is the photo's. `home` takes the focus from a button that goes away. */
  constructor(holder, name, home) {
    Object.assign(this, fromTemplate("task"), { name });
    holder.replaceWith(this.element);
    whenPressed(this.parts.cancel, () => (home.focus(), this.stop(new Problem("Cancelled.", "retry"))));
    whenPressed(this.parts.retry, () => (home.focus(), this.retry()));
  }

  /** Do `work`, which `retry` then repeats. Whatever earlier work still waits for is dropped. */
  async run(step, work) {
    this.abort();
    const { signal } = (this.controller = new AbortController());
    const onBusy = () => (this.parts.step.textContent = "The server is busy. Waiting…");
    const ask = async (route, photo) => {
      const answer = await upload(route, photo, { signal, onBusy });
      signal.throwIfAborted();
      return answer;
    };
    this.retry = () => this.run(step, work);
    this.parts.step.textContent = step;
    notify("");
    this.show(true, null);
    const problem = await work(ask).then(() => null, (error) => signal.aborted || Problem.of(error));
    if (signal.aborted) return;
    this.stop(problem);
    if (problem && problem.remedy !== "key") this.pointOut();
  }

  abort() {
    this.controller?.abort();
  }

  stop(problem) {
    this.abort();
    this.show(false, problem);
  }

  /** Bring the error into view, but never pull the reader away from another photo. */
  pointOut() {
    const isShown = !this.element.closest("details:not([open])") && isInView(this.element.closest(".card"));
    if (isShown) this.parts.failure.scrollIntoView({ block: "nearest" });
    else notify(`${this.name}: ${this.problem.message}`);
  }

  show(busy, problem) {
    const { element, parts } = this;
    this.problem = problem;
    element.classList.toggle("busy", busy);
    element.hidden = !busy && !problem;
    parts.working.hidden = !busy;
    parts.failure.hidden = !problem;
    parts.retry.hidden = problem?.remedy !== "retry";
    parts.error.textContent = problem?.message ?? "";
    element.dispatchEvent(new Event("changed", { bubbles: true }));
  }
}
