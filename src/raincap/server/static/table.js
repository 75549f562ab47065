// Every photo's result in one file, with the rows and columns of `raincap caption`, and its doubt.

import { withDoubt } from "./words.js";

const COLUMNS = `path caption method visibility error confidence blank scene weather probability
  rain snow fog dust flood night person vehicle animal objects guess count doubt`.split(/\s+/);

export function asText(rows) {
  return rows.flatMap((row) => (row.caption ? `${row.path}\t${withDoubt(row)}` : [])).join("\n");
}

export function asJsonLines(rows) {
  return rows.map((row) => `${JSON.stringify(row)}\n`).join("");
}

export function asCsv(rows) {
  const lines = rows.map((row) => COLUMNS.map((column) => cell(row[column] ?? row.tags?.[column] ?? "")));
  return [COLUMNS, ...lines].map((cells) => `${cells.join(",")}\n`).join("");
}

function cell(value) {
  if (Array.isArray(value)) return cell(JSON.stringify(value));
  const text = /^\s*[=+\-@]/.test(value) ? `'${value}` : String(value); // Or a spreadsheet takes it for a formula.
  return /[",\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
}
