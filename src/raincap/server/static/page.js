// The ways for photos to come in, what is done to all of them at once, and the API key.

import { Problem, checkKey, health, useKey } from "./api.js";
import { Card } from "./card.js";
import { droppedPhotos } from "./dropped.js";
import { announce, copy, download, notify, whenPressed } from "./outputs.js";
import { byId } from "./parts.js";
import { asCsv, asJsonLines, asText } from "./table.js";

const named = (files) => [...files].map((file) => ({ file, name: file.name }));
let cards = []; // in the page's order

function add(photos) {
  notify(photos.length ? "" : "That was not a file. Save the image first, or copy the image itself.");
  if (!photos.length) return;
  const added = photos.map((photo) => new Card(photo, photos.length === 1));
  cards = [...added, ...cards];
  byId("cards").prepend(...added.map((card) => card.element));
  announce(`Captioning ${added.length === 1 ? added[0].name : `${added.length} photos`}.`);
  for (const card of added) {
    card.element.addEventListener("changed", () => {
      if (card.tasks.some((task) => task.problem?.remedy === "key")) askForKey();
      showSummary();
    });
    card.element.addEventListener("removed", () => {
      cards = cards.filter((other) => other !== card);
      showSummary();
    });
    card.run();
  }
  added[0].parts.name.focus({ preventScroll: true });
  added[0].element.scrollIntoView();
}

for (const [button, input] of [["choose", "files"], ["photograph", "camera"]]) {
  byId(button).onclick = () => byId(input).click();
  byId(input).onchange = ({ target }) => {
    if (target.files.length) add(named(target.files));
    target.value = ""; // Or choosing the same file again would not count as a change.
  };
}

document.addEventListener("paste", ({ target, clipboardData: { files } }) => {
  if (files.length || !target.matches("input:read-write")) add(named(files));
});
document.addEventListener("dragover", (event) => {
  event.preventDefault();
  byId("drop").classList.add("over");
});
document.addEventListener("dragleave", () => byId("drop").classList.remove("over"));
document.addEventListener("drop", (event) => {
  event.preventDefault();
  byId("drop").classList.remove("over");
  droppedPhotos(event.dataTransfer).then(add, (error) => notify(Problem.of(error).message));
});

const rows = () => cards.flatMap((card) => card.rows);
const needing = (remedy) => cards.flatMap((card) => card.tasks).filter((task) => task.problem?.remedy === remedy);
const timestamp = () => new Date().toLocaleString("sv").replace(/\D/g, "-"); // Swedish puts the year first.
const saveAll = (text, suffix) => download(new Blob([text]), `raincap-${timestamp()}.${suffix}`);

whenPressed(byId("copy-all"), () => copy(asText(rows()), byId("copy-all")));
whenPressed(byId("save-csv"), () => saveAll(asCsv(rows()), "csv"));
whenPressed(byId("save-jsonl"), () => saveAll(asJsonLines(rows()), "jsonl"));
whenPressed(byId("retry-all"), () => {
  byId("summary").focus();
  for (const task of needing("retry")) task.retry();
});
whenPressed(byId("dismiss"), () => notify(""));

function showSummary() {
  const done = cards.filter((card) => card.result).length;
  const failed = cards.filter((card) => card.tasks.some((task) => task.problem)).length;
  byId("all").hidden = !cards.length;
  byId("summary").textContent = `${done} of ${cards.length} captioned${failed ? `, ${failed} with an error` : ""}`;
  byId("copy-all").disabled = !done;
  byId("retry-all").hidden = !needing("retry").length;
  // The results are nowhere but on this page.
  byId("reference").target = cards.length ? "_blank" : "";
  window.onbeforeunload = cards.length ? (event) => event.preventDefault() : null;
}

function askForKey() {
  byId("key-form").hidden = false;
  byId("key").focus();
}

byId("key-form").onsubmit = async (event) => {
  event.preventDefault();
  useKey(byId("key").value.trim());
  try {
    await checkKey();
  } catch (error) {
    return notify(error.remedy === "key" ? "The server did not accept that key." : Problem.of(error).message);
  }
  notify("");
  byId("key-form").reset();
  byId("key-form").hidden = true;
  byId("choose").focus();
  announce("The key is accepted.");
  for (const task of needing("key")) task.retry();
};

health().then(
  (server) => server.needs_key && askForKey(),
  (error) => notify(Problem.of(error).message),
);
