// The digest, and the timeline with its search.

import { Problem, call } from "./api.js";
import { notify } from "./outputs.js";
import { byId, fromTemplate, make, showImage } from "./parts.js";
import { clock, day, moment } from "./words.js";

const PAGE = 50; // entries
const form = byId("search");
let most = PAGE;
let asked = 0;
let items = new Map(); // by the entry as JSON, so that one that has not changed keeps its picture and the focus

export async function refreshTimeline() {
  const { words, camera, since, until } = Object.fromEntries(new FormData(form));
  const seconds = (time, more) => time && Math.min(Math.max(new Date(time) / 1000 + more, 1), 1e10);
  const query = { words, camera, since: seconds(since, 0), until: seconds(until, 59.999), most };
  query.tz = Intl.DateTimeFormat().resolvedOptions().timeZone;
  if (since && until && query.until < query.since) return say("found", "“To” is before “From”.");
  const turn = ++asked;
  const answer = await call(`timeline?${new URLSearchParams(Object.entries(query).filter(([, value]) => value))}`);
  if (turn !== asked) return;
  const { digest, entries, more, trouble } = answer;
  const none = words || camera || since || until ? "Nothing matches." : "Nothing yet. Visits and weather will appear here.";
  say("digest", digest);
  say("found", entries.length ? `${more ? "The latest " : ""}${entries.length} entr${entries.length === 1 ? "y" : "ies"}.` : none);
  say("trouble", `Its file cannot be written, so ${trouble}. Alerts do not depend on it. raincap's messages have the cause.`);
  byId("trouble").hidden = !trouble;
  byId("more").hidden = !more;
  show(entries);
}

function say(id, text) {
  if (byId(id).textContent !== text) byId(id).textContent = text;
}

function show(entries) {
  const keys = entries.map((entry) => JSON.stringify([entry, day(entry.began)]));
  if (keys.join() === [...items.keys()].join()) return;
  const [old, focused] = [items, document.activeElement];
  items = new Map(keys.map((key, place) => [key, old.get(key) ?? itemOf(entries[place])]));
  for (const [key, item] of old) if (!items.has(key)) forget(item);
  const days = [];
  for (const [place, { began }] of entries.entries()) {
    if (days.at(-2)?.textContent !== day(began)) days.push(make("h3", day(began)), make("ul", ""));
    days.at(-1).append(items.get(keys[place]));
  }
  byId("days").replaceChildren(...days);
  if (focused !== document.activeElement) focused.focus({ preventScroll: true });
}

const thumbnails = new IntersectionObserver(
  (sightings) => {
    for (const { target } of sightings.filter((each) => each.isIntersecting)) {
      thumbnails.unobserve(target);
      call(target.dataset.route).then((blob) => showImage(target, blob), () => setTimeout(() => thumbnails.observe(target), 5000));
    }
  },
  { rootMargin: "400px" },
);

function forget(item) {
  thumbnails.unobserve(item.querySelector("img"));
  showImage(item.querySelector("img"), null);
}

function itemOf({ id, kind, camera, name, place, began, ended, lasting, caption, pictured }) {
  const { element, parts } = fromTemplate("entry");
  const what = kind === "alert" ? `Alert: ${name}` : name[0].toUpperCase() + name.slice(1) + place;
  const end = day(ended) === day(began) ? clock(ended) : moment(ended);
  element.classList.add(kind);
  parts.time.textContent = lasting ? `Since ${clock(began)}` : end === clock(began) ? end : `${clock(began)} to ${end}`;
  parts.time.dateTime = new Date(1000 * began).toISOString();
  parts.camera.textContent = camera && ` · ${camera}`;
  parts.what.textContent = what;
  parts.caption.textContent = caption;
  parts.enlarge.hidden = !pictured;
  parts.enlarge.ariaLabel = `Larger picture: ${what}, ${clock(began)}`;
  parts.enlarge.onclick = () => (parts.enlarge.ariaExpanded = String(parts.enlarge.ariaExpanded !== "true"));
  parts.thumbnail.dataset.route = `thumbnails/${id}`;
  if (pictured) thumbnails.observe(parts.thumbnail);
  return element;
}

let typing;
function search(count = PAGE) {
  most = count;
  clearTimeout(typing);
  typing = setTimeout(() => refreshTimeline().catch((error) => notify(Problem.of(error).message)), 150);
}

form.oninput = form.onreset = () => search();
form.onsubmit = (event) => event.preventDefault();
byId("more").onclick = () => search(most + PAGE);
