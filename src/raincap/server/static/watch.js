// The page of `raincap watch --serve`: it asks for the key if need be, and keeps everything fresh.

import { Problem, useKey } from "./api.js";
import { refreshCameras } from "./cameras.js";
import { notify, whenPressed } from "./outputs.js";
import { byId } from "./parts.js";
import { refreshTimeline } from "./timeline.js";

const PAUSE = 1000; // milliseconds between looks at the cameras
const LOOKS_A_TIMELINE = 5;
const KEPT_KEY = "raincap-key";

/** Until the key is refused. A page that nobody looks at costs the server nothing. */
async function follow(onceShown = () => {}) {
  for (let look = 0; ; await new Promise((resolve) => setTimeout(resolve, PAUSE))) {
    if (document.hidden) {
      look = 0;
      continue;
    }
    try {
      await refreshCameras();
      if (look++ % LOOKS_A_TIMELINE === 0) await refreshTimeline();
    } catch (error) {
      if (error.remedy === "key") return;
      look = 0;
      const message = `${Problem.of(error).message} What you see may be out of date.`;
      if (byId("lost").textContent !== message) byId("lost").textContent = message;
      continue;
    }
    byId("lost").textContent = "";
    if (!byId("everything").hidden) continue;
    byId("everything").hidden = false;
    onceShown();
  }
}

function askForKey() {
  byId("everything").hidden = true;
  byId("key-form").hidden = false;
  byId("key").focus();
}

/** A browser may forbid storage, and then the key is asked for each time. */
function withStorage(use) {
  try {
    return use(localStorage);
  } catch {
    return null;
  }
}

byId("key-form").onsubmit = async (event) => {
  event.preventDefault();
  const [key, remember] = [byId("key").value.trim(), byId("remember").checked];
  useKey(key);
  notify("");
  byId("key-form").hidden = true;
  await follow(() => {
    withStorage((storage) => (remember ? storage.setItem(KEPT_KEY, key) : storage.removeItem(KEPT_KEY)));
    byId("key-form").reset();
    byId("digest").focus();
  });
  notify("The server did not accept that key.");
  askForKey();
};

whenPressed(byId("dismiss"), () => notify(""));
for (const button of document.querySelectorAll("[data-close]")) button.onclick = () => button.closest("dialog").close();

useKey(withStorage((storage) => storage.getItem(KEPT_KEY)) ?? "");
follow().then(askForKey);
