// Each camera's latest frame with its zones, boxes, scores and states, and keeping a frame as an example.

import { Problem, call } from "./api.js";
import { boxOf } from "./findings.js";
import { byId, fromTemplate, isInView, make, showImage } from "./parts.js";
import { moment, objectInWords, percent } from "./words.js";
import { drawZones, editZones } from "./zones.js";

let panels = [];

export async function refreshCameras() {
  const cameras = await call("cameras");
  const layoutOf = (list) => JSON.stringify(list.map(({ title, states }) => [title, states.map(({ name }) => name)]));
  if (layoutOf(cameras) !== layoutOf(panels.map((panel) => panel.camera))) {
    panels = cameras.map((camera, number) => new Panel(camera, number));
    byId("cameras").replaceChildren(...panels.map((panel) => panel.element));
    const choices = cameras.map(({ title }, number) => new Option(title, number));
    byId("search").elements.camera.replaceChildren(new Option("All", ""), ...choices);
  }
  await Promise.all(panels.map((panel, number) => panel.show(cameras[number])));
}

class Panel {
  constructor(camera, number) {
    Object.assign(this, fromTemplate("camera"), { camera, route: `cameras/${number}` });
    this.parts.title.textContent = camera.title;
    this.parts.draw.onclick = () => editZones(this, refreshCameras);
    for (const [place, { name }] of camera.states.entries()) {
      const button = Object.assign(make("button", `Mark as an example of “${name}”`), { disabled: true });
      button.onclick = () => teach(this, this.camera.states[place]);
      this.parts.buttons.append(button);
    }
  }

  async show(camera) {
    const { parts, element } = this;
    const { title, time, offline, zones, objects, rules, states } = (this.camera = camera);
    element.classList.toggle("offline", Boolean(offline));
    const seen = time ? `Frame of ${moment(time, "medium")}` : "No frame yet";
    parts.status.textContent = offline ? `Offline since ${moment(offline)}` : seen;
    showIfNew(parts.rules, rules, ruleOf);
    showIfNew(parts.states, states, stateOf);
    drawZones(parts.zones, zones);
    if (time && time !== this.shown && (!this.frame || isInView(element))) {
      showImage(parts.photo, (this.frame = await call(`${this.route}/frame`)));
      this.shown = time;
      parts.frame.hidden = false;
      for (const button of parts.buttons.children) button.disabled = false;
    }
    showIfNew(parts.boxes, objects, boxOf);
    parts.photo.alt = `The latest frame of ${title}: ${objects.map(objectInWords).join(", ") || "nothing found"}`;
  }
}

/** Rebuilding a list would make a screen reader lose its place. */
function showIfNew(list, items, elementOf) {
  const content = JSON.stringify(items);
  if (list.shown !== content) list.replaceChildren(...items.map(elementOf));
  list.shown = content;
}

function ruleOf({ name, score, holds }) {
  const item = make("li", "", holds ? "holds" : "");
  const bar = Object.assign(make("progress", ""), { value: score ?? 0, ariaHidden: "true" });
  item.append(make("span", name), bar, make("span", score === null ? "unknown" : `${holds ? "yes " : ""}${percent(score)}`));
  return item;
}

function stateOf({ name, now, lesson }) {
  const item = make("li", `${name}: `);
  item.append(make("b", now ?? "like none of its examples"), make("p", lesson ?? "", "hint"));
  return item;
}

/** The frame stays as it was when the button was pressed. */
function teach({ frame, route, parts }, { name, labels }) {
  const dialog = byId("teaching");
  let busy = false;
  const keep = async (label) => {
    if (busy) return;
    busy = true;
    try {
      await call(`${route}/examples?${new URLSearchParams({ state: name, label })}`, frame);
      dialog.close();
      parts.kept.textContent = `Kept as an example of “${name}”: ${label}.`;
    } catch (error) {
      byId("label-error").textContent = Problem.of(error).message;
    }
    busy = false;
  };
  byId("teaching-title").textContent = `In this frame, “${name}” is…`;
  byId("label-error").textContent = parts.kept.textContent = "";
  const choiceOf = (label) => Object.assign(make("button", label, "primary"), { onclick: () => keep(label) });
  byId("labels").replaceChildren(...labels.map(choiceOf));
  byId("label-form").reset();
  byId("label-form").onsubmit = (event) => {
    event.preventDefault();
    keep(byId("label").value.trim());
  };
  showImage(dialog.querySelector("img"), frame);
  dialog.showModal();
}
