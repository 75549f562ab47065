// A result in words, with its doubt: the same on the page, aloud and in a file.

const LIKELY = 0.65; // Between this and its opposite, a probability decides nothing.
const UNSURE = "raincap is unsure of this, and may be wrong.";

export const WEATHERS = ["rain", "snow", "fog", "dust"];

export const percent = (share) => `${Math.round(100 * share)}%`;
export const isLikely = (chance) => chance >= LIKELY;
const isUnsure = (chance) => !isLikely(chance) && !isLikely(1 - chance);

export function withDoubt({ caption, doubt, blank }) {
  return doubt && !blank ? `${caption} ${UNSURE}` : caption;
}

export function trustInWords({ blank, doubt, guess, confidence }) {
  if (blank) return "Blank frame: it is flat or only noise, so no caption was guessed.";
  const words = [
    doubt && UNSURE,
    guess && "It left out what it could not be sure of.",
    confidence === null ? "Its confidence is unknown." : `Confidence: ${percent(confidence)}.`,
  ];
  return words.filter(Boolean).join(" ");
}

export function answerInWords(result) {
  const { caption, probability } = result;
  if (probability === null) return withDoubt(result);
  if (probability === 0.5) return caption; // It says that it cannot tell.
  return `${isUnsure(probability) ? "Unsure." : caption} The chance of yes is ${percent(probability)}.`;
}

export function weatherInWords({ weather, tags }) {
  const chance = tags[weather] ?? WEATHERS.reduce((rest, kind) => rest - tags[kind], 1);
  const name = weather === "none" ? "no rain, snow, fog or dust" : weather;
  return `${isLikely(chance) ? "" : "unsure, perhaps "}${name} (${percent(chance)})`;
}

export function tagInWords(tag, chance) {
  if (isUnsure(chance)) return `${tag}: unsure (${percent(chance)})`;
  return isLikely(chance) ? `${tag} (${percent(chance)})` : `${tag === "night" ? "not" : "no"} ${tag}`;
}

export function objectInWords({ name, score, box: [left, , right] }) {
  const place = ["on the left", "in the middle", "on the right"][Math.min(Math.floor(1.5 * (left + right)), 2)];
  return `${name} ${place} (${percent(score)})`;
}

// These take seconds since 1970, and spell them as the digest does.
const spelled = (seconds, options) => new Date(1000 * seconds).toLocaleString("en-GB", options);
export const clock = (seconds, timeStyle = "short") => spelled(seconds, { timeStyle });

export function day(seconds) {
  const dateOf = (daysAgo) => new Date(new Date().setDate(new Date().getDate() - daysAgo)).toDateString();
  const near = { [dateOf(0)]: "Today", [dateOf(1)]: "Yesterday" }[new Date(1000 * seconds).toDateString()];
  return near ?? spelled(seconds, { weekday: "long", day: "numeric", month: "long" });
}

export function moment(seconds, timeStyle) {
  const date = day(seconds) === "Today" ? "" : ` on ${spelled(seconds, { day: "numeric", month: "long" })}`;
  return clock(seconds, timeStyle) + date;
}
