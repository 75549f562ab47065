// What the pieces of the page are built with. The server's words only ever go in as text.

export const byId = (id) => document.getElementById(id);

/** A copy of a template, and its elements by their data-part. */
export function fromTemplate(id) {
  const element = document.getElementById(id).content.firstElementChild.cloneNode(true);
  const named = [...element.querySelectorAll("[data-part]")];
  return { element, parts: Object.fromEntries(named.map((each) => [each.dataset.part, each])) };
}

export function make(tag, textContent, className = "") {
  return Object.assign(document.createElement(tag), { textContent, className });
}

export function isInView(element) {
  const { top, bottom } = element.getBoundingClientRect();
  return bottom > 0 && top < innerHeight;
}

/** With no blob, the one that it showed is let go. */
export function showImage(image, blob) {
  URL.revokeObjectURL(image.src);
  if (blob) image.src = URL.createObjectURL(blob);
  else image.removeAttribute("src");
}
