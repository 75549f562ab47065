// Draws what the server found in one photo. Its words only ever go in as text.

const THRESHOLD = 0.5; // A tag holds from this probability on.
const WEATHERS = { rain: "Rain", snow: "Snow", fog: "Fog", dust: "Dust", none: "No rain, snow, fog or dust" };

const percent = (share) => `${Math.round(100 * share)}%`;

/** Any of the four may be missing, because it has not arrived yet. */
export function showFindings(parts, { picture, ours, plain, restored }) {
  showImage(parts.rainy, picture);
  showImage(parts.restored, restored);
  parts.picture.hidden = !picture;
  parts.findings.hidden = !picture && !ours;
  parts.overlay.hidden = parts.saveRestored.disabled = !restored;
  for (const name of ["copy", "speak", "saveCaption"]) parts[name].disabled = !ours;
  parts.ours.textContent = ours?.caption ?? "";
  parts.plain.textContent = plain?.caption ?? "";
  parts.blank.hidden = !ours?.blank;
  parts.doubt.hidden = !ours?.doubt || ours.blank;
  for (const name of ["visibility", "confidence"]) {
    parts[name].textContent = !ours ? "…" : ours[name] === null ? "unknown" : percent(ours[name]);
    parts[`${name}Bar`].style.setProperty("--share", ours?.[name] ?? 0);
  }
  parts.reading.hidden = !ours?.weather;
  if (ours?.weather) showReading(parts, ours);
}

function showReading(parts, { weather, tags }) {
  parts.weather.textContent = WEATHERS[weather] + (weather in tags ? ` ${percent(tags[weather])}` : "");
  const others = Object.entries(tags).filter(([tag]) => !(tag in WEATHERS));
  const items = others.map(([tag, chance]) => {
    const holds = chance >= THRESHOLD;
    const textContent = holds ? `${tag} ${percent(chance)}` : `${tag === "night" ? "not" : "no"} ${tag}`;
    return Object.assign(document.createElement("li"), { textContent, className: holds ? "holds" : "" });
  });
  parts.tags.replaceChildren(...items);
}

export function answerInWords({ caption, probability, doubt, blank }) {
  if (probability !== null) return `${caption} The chance of yes is ${percent(probability)}.`;
  return doubt && !blank ? `${caption} raincap is unsure of this answer.` : caption;
}

const showing = new WeakMap();

function showImage(image, blob) {
  if (showing.get(image) === blob) return;
  showing.set(image, blob);
  URL.revokeObjectURL(image.src);
  if (blob) image.src = URL.createObjectURL(blob);
  else image.removeAttribute("src");
}
