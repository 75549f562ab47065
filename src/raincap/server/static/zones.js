// Showing zones, and drawing one by touch, mouse or keyboard. A corner is across and down, each from 0 to 1.

import { Problem, call } from "./api.js";
import { copy } from "./outputs.js";
import { byId, make, showImage } from "./parts.js";
import { percent } from "./words.js";

const SVG = "http://www.w3.org/2000/svg";
const REACH = 16; // pixels within which a press takes hold of a corner
const EDGE = 0.02; // A corner this near the frame's edge is put on it, so that feet at the very bottom count.
const STEPS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

const canvas = byId("canvas");
let panel, refresh, corners, cross;

export function drawZones(layer, zones) {
  const middle = (shape) => [0, 1].map((axis) => shape.reduce((sum, corner) => sum + corner[axis], 0) / shape.length);
  const names = Object.entries(zones).map(([name, shape]) => placed(make("span", name), middle(shape)));
  layer.replaceChildren(outlines(Object.values(zones)), ...names);
  layer.ariaHidden = "true";
}

export function editZones(itsPanel, refreshCameras) {
  [panel, refresh, corners, cross] = [itsPanel, refreshCameras, [], [0.5, 0.5]];
  byId("zones-title").textContent = `Zones of ${panel.camera.title}`;
  byId("zone-error").textContent = byId("zone-done").textContent = "";
  byId("unsaved").hidden = true;
  byId("zone-form").reset();
  showImage(canvas.querySelector("img"), panel.frame);
  showZones();
  showDraft();
  byId("zones").showModal();
  canvas.focus();
}

function outlines(shapes) {
  const drawing = document.createElementNS(SVG, "svg");
  drawing.setAttribute("viewBox", "0 0 1 1");
  drawing.setAttribute("preserveAspectRatio", "none");
  for (const shape of shapes) drawing.appendChild(document.createElementNS(SVG, "polygon")).setAttribute("points", shape.join(" "));
  return drawing;
}

function placed(element, [across, down]) {
  Object.assign(element.style, { left: `${100 * across}%`, top: `${100 * down}%` });
  return element;
}

function showZones() {
  const itemOf = (name) => {
    const [item, button] = [make("li", name), make("button", "Remove", "quiet")];
    button.ariaLabel = `Remove ${name}`;
    button.onclick = () => confirm(`Remove the zone “${name}”?`) && change(name, null);
    item.append(button);
    return item;
  };
  drawZones(canvas.querySelector(".marks"), panel.camera.zones);
  byId("zone-list").replaceChildren(...Object.keys(panel.camera.zones).map(itemOf));
}

function showDraft(said = "") {
  byId("draft").replaceChildren(outlines([corners]), ...corners.map((corner) => placed(make("span", ""), corner)));
  placed(byId("cross"), cross);
  const advice = ["", " Add another: two make a box.", " They make a box; or add more."][corners.length] ?? "";
  byId("cursor").textContent = `${said}${corners.length} corner${corners.length === 1 ? "" : "s"}.${advice}`;
  if (corners.length === 2) byId("draft").firstChild.replaceWith(outlines([shape()]));
}

function shape() {
  if (corners.length !== 2) return corners;
  const [[left, top], [right, bottom]] = corners;
  return [[left, top], [right, top], [right, bottom], [left, bottom]];
}

const within = (share) => Math.round(1000 * Math.min(Math.max(share, 0), 1)) / 1000;

canvas.onpointerdown = (press) => {
  if (press.button || !press.isPrimary) return;
  const { left, top, width, height } = canvas.getBoundingClientRect();
  const snapped = (share) => (share < EDGE ? 0 : share > 1 - EDGE ? 1 : within(share));
  const at = ({ clientX, clientY }) => [snapped((clientX - left) / width), snapped((clientY - top) / height)];
  const isNear = ([across, down]) => Math.hypot(left + across * width - press.clientX, top + down * height - press.clientY) < REACH;
  let held = corners.findIndex(isNear);
  const fresh = !corners.length;
  if (held < 0) held = corners.push(at(press)) - 1;
  canvas.setPointerCapture(press.pointerId);
  canvas.onpointermove = (move) => {
    // A drag across an empty picture draws a box.
    if (fresh && !held && Math.hypot(move.clientX - press.clientX, move.clientY - press.clientY) < REACH) return;
    if (fresh) held = 1;
    corners[held] = at(move);
    showDraft();
  };
  showDraft();
};
canvas.onlostpointercapture = () => (canvas.onpointermove = null);

canvas.onkeydown = (event) => {
  const step = STEPS[event.key];
  if (step) cross = cross.map((share, axis) => within(share + step[axis] * (event.shiftKey ? 0.01 : 0.05)));
  else if (event.key === "Enter" || event.key === " ") corners.push(cross);
  else if (event.key === "Backspace") corners.pop();
  else return;
  event.preventDefault();
  showDraft(`${percent(cross[0])} across, ${percent(cross[1])} down. `);
};

byId("undo").onclick = () => {
  corners.pop();
  showDraft();
};

byId("zone-form").onsubmit = (event) => {
  event.preventDefault();
  const name = byId("zone-name").value.trim();
  if (corners.length < 2) byId("zone-error").textContent = "Mark its corners on the picture first.";
  else if (!Object.hasOwn(panel.camera.zones, name) || confirm(`Replace the zone “${name}”?`)) change(name, shape());
};

byId("copy").onclick = () => copy(byId("toml").textContent, byId("copy")).catch(showError);

function showError(error) {
  byId("zone-error").textContent = Problem.of(error).message;
}

async function change(name, shape) {
  byId("zone-error").textContent = byId("zone-done").textContent = "";
  try {
    const { saved, why, toml } = await call(`${panel.route}/zones`, { name, corners: shape });
    await refresh();
    const done = `“${name}” is ${shape ? "in use" : "removed"}`;
    const advice = `${why}. To keep the change, put this in the camera's table in cameras.toml, in place of its zones:`;
    byId("zone-done").textContent = saved ? `${done}, and ${saved} is saved.` : `${done} until raincap stops, for ${advice}`;
    byId("unsaved").hidden = !toml;
    byId("toml").textContent = toml ?? "";
  } catch (error) {
    return showError(error);
  }
  if (shape) {
    corners = [];
    byId("zone-form").reset();
  } else canvas.focus();
  showZones();
  showDraft();
  byId("zone-list").previousElementSibling.scrollIntoView({ block: "nearest" });
}
