// The ways for photos to come in, and the API key.

import { checkKey, health, useKey } from "./api.js";
import { Card } from "./card.js";
import { announce } from "./outputs.js";

const byId = (id) => document.getElementById(id);
const notify = (text) => (byId("notice").textContent = text);
const cards = new Set();

function add(files) {
  notify(files.length ? "" : "That was not a file. Save the image first, or copy the image itself.");
  if (!files.length) return;
  const added = [...files].map((file) => new Card(file));
  byId("cards").prepend(...added.map((card) => card.element));
  announce(`Captioning ${added.length === 1 ? added[0].file.name : `${added.length} photos`}.`);
  for (const card of added) {
    cards.add(card);
    card.element.addEventListener("removed", () => cards.delete(card));
    card.run();
  }
  added[0].element.scrollIntoView({ block: "nearest" });
}

for (const [button, input] of [["choose", "files"], ["photograph", "camera"]]) {
  byId(button).onclick = () => byId(input).click();
  byId(input).onchange = ({ target }) => {
    if (target.files.length) add(target.files);
    target.value = ""; // Or choosing the same file again would not count as a change.
  };
}

document.addEventListener("paste", (event) => {
  if (event.target !== byId("key")) add(event.clipboardData.files);
});
document.addEventListener("dragover", (event) => {
  event.preventDefault();
  byId("drop").classList.add("over");
});
document.addEventListener("dragleave", () => byId("drop").classList.remove("over"));
document.addEventListener("drop", (event) => {
  event.preventDefault();
  byId("drop").classList.remove("over");
  add(event.dataTransfer.files);
});

byId("key-form").onsubmit = async (event) => {
  event.preventDefault();
  useKey(byId("key").value.trim());
  try {
    await checkKey();
  } catch (error) {
    return notify(error.message);
  }
  notify("");
  byId("key-form").hidden = true;
  byId("choose").focus();
  announce("The key is accepted.");
  for (const card of cards) if (card.failed) card.run();
};

health().then(
  (server) => (byId("key-form").hidden = !server.needs_key),
  (error) => notify(error.message),
);
