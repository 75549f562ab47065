// Draws what the server found in one photo.

import { make } from "./parts.js";
import { WEATHERS, isLikely, objectInWords, percent, tagInWords, trustInWords, weatherInWords } from "./words.js";

export function showFindings(parts, result) {
  const { caption, doubt, guess, objects, weather, tags, visibility } = result;
  parts.findings.hidden = false;
  parts.ours.textContent = caption;
  parts.trust.textContent = trustInWords(result);
  parts.trust.classList.toggle("warning", Boolean(doubt));
  parts.guess.hidden = !guess;
  parts.guessed.textContent = guess;

  parts.found.hidden = !objects.length;
  parts.objects.replaceChildren(...objects.map((each) => make("li", objectInWords(each), "holds")));
  parts.boxes.replaceChildren(...objects.map(boxOf));

  parts.reading.hidden = parts.tagged.hidden = !weather;
  parts.weather.textContent = weather && weatherInWords(result);
  const others = Object.entries(tags).filter(([tag]) => !WEATHERS.includes(tag));
  const items = others.map(([tag, chance]) => make("li", tagInWords(tag, chance), isLikely(chance) ? "holds" : ""));
  parts.tags.replaceChildren(...items);
  parts.visibility.textContent = visibility === null ? "cannot be told" : `${percent(visibility)} (100% is clear air)`;
}

export function boxOf({ name, box: [left, top, right, bottom] }) {
  const box = make("div", "", "box");
  box.style.inset = [top, 1 - right, 1 - bottom, left].map((share) => `${100 * share}%`).join(" ");
  box.append(make("span", name));
  return box;
}
