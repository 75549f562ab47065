// The photos in what was dropped on the page.

import { Problem } from "./api.js";

const MOST_IN_FOLDERS = 200; // Each keeps its restored photo in memory.
const NOT_THE_USERS = /^(\.|@eaDir$|#recycle$|\$RECYCLE\.BIN$)/i; // hidden files, and a NAS's thumbnails and bins

/** Each as { file, name }. Call it within the drop event, after which the browser empties `transfer`. */
export async function droppedPhotos(transfer) {
  const items = [...transfer.items].filter((item) => item.kind === "file");
  const dropped = items.map((item) => ({ entry: item.webkitGetAsEntry(), file: item.getAsFile() }));
  const loose = dropped.filter(({ entry }) => !entry?.isDirectory).map(({ file }) => ({ file, name: file.name }));
  const found = [];
  for (const { entry } of dropped) if (entry?.isDirectory) await gather(entry, found);
  if (dropped.length && !loose.length && !found.length) throw new Problem("There are no photos in that folder.");
  return [...loose, ...found.sort((one, other) => one.name.localeCompare(other.name, "en", { numeric: true }))];
}

async function gather(folder, found) {
  const reader = folder.createReader();
  for (let entries; (entries = await read(folder, reader.readEntries.bind(reader))).length; ) {
    for (const entry of entries.filter(({ name }) => !NOT_THE_USERS.test(name))) {
      if (entry.isDirectory) await gather(entry, found);
      else {
        const file = await read(entry, entry.file.bind(entry));
        if (isPhoto(file)) found.push({ file, name: entry.fullPath.slice(1) });
      }
      if (found.length > MOST_IN_FOLDERS) {
        throw new Problem(`That is more than ${MOST_IN_FOLDERS} photos. Drop fewer, or run raincap caption.`);
      }
    }
  }
}

function read(entry, start) {
  return new Promise((resolve, reject) => start(resolve, () => reject(new Problem(`${entry.name} cannot be read.`))));
}

function isPhoto({ type, name }) {
  return /^image\/(?!svg)/.test(type) || /\.(hei[cf]|hif|p[bgnp]m)$/i.test(name);
}
