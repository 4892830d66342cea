// Draws the page that the address names, keeps it current, and says so when it is not.

import { api, empty, present } from "./dom.js";
import { zonedClock } from "./format.js";
import { historyPage } from "./history.js";
import { patchChildren } from "./patch.js";
import { pipelinePage, pipelinesPage } from "./pipelines.js";
import { tablePage, tablesPage } from "./tables.js";

// A page, its place in the menu, and the seconds between two looks. The past does not change.
const PAGES = {
  "": [pipelinesPage, "pipelines", 2],
  pipeline: [pipelinePage, "pipelines", 2],
  tables: [tablesPage, "tables", 5],
  table: [tablePage, "tables", 5],
  history: [historyPage, "tables", null],
};
// Longer than the server waits for its catalog, so that the right one is blamed.
const PATIENCE = 8000;
const SILENT = "The server does not answer.";

const [page, menu, seconds] = PAGES[location.pathname.split("/").pop()];
const [main, stale] = ["main", "#stale"].map((selector) => document.querySelector(selector));
const troubles = { page: null, catalog: null };
let drawnAt = null;
let drawings = 0;

function report(about, trouble) {
  troubles[about] = trouble;
  const isOld = Boolean(drawnAt && (troubles.page || troubles.catalog === SILENT));
  const text = [isOld && `This is how things stood at ${zonedClock(drawnAt)}.`, troubles.page ?? troubles.catalog];
  patchChildren(stale, [new Text(text.filter(Boolean).join(" "))]);
  stale.hidden = !stale.textContent;
  main.classList.toggle("old", isOld);
}

// Report what a request raises, and also that it is late: a server that hangs raises nothing.
async function watched(about, request) {
  const late = setTimeout(() => report(about, SILENT), PATIENCE);
  try {
    await request();
    report(about, null);
  } catch (error) {
    report(about, error.status ? error.message : SILENT);
    if (!(error.status || error.unanswered)) throw error;
  } finally {
    clearTimeout(late);
  }
}

function show(content) {
  patchChildren(main, present([content]));
  main.removeAttribute("aria-busy");
  // On a phone the commits have a short box of their own.
  const chosen = main.querySelector(".timeline [aria-current]");
  if (chosen) chosen.closest(".timeline").scrollTop = chosen.offsetTop - chosen.offsetHeight;
  document.title = `${main.querySelector("h1, h2").textContent} · Headrace`;
}

const draw = () =>
  watched("page", async () => {
    const drawing = ++drawings;
    try {
      const content = await page(Object.fromEntries(new URLSearchParams(location.search)), () => drawing === drawings);
      if (drawing !== drawings) return;
      show(content);
      drawnAt = Date.now();
    } catch (error) {
      // What is known to be gone is not shown as it was.
      if (drawnAt && !(error.status < 500)) throw error;
      show(empty("This page cannot be shown", error.unanswered ? SILENT : error.message));
      drawnAt = null;
    }
  });

async function repeat(pause, task) {
  try {
    if (!document.hidden) await task();
  } finally {
    setTimeout(repeat, pause * 1000, pause, task);
  }
}

addEventListener("popstate", (event) => {
  // A control that keeps the focus keeps its value, which is wrong after the browser's Back.
  if (event.isTrusted) document.activeElement.blur();
  draw();
});
document.addEventListener("visibilitychange", () => seconds && !document.hidden && draw());
document.getElementById(menu).setAttribute("aria-current", "page");
repeat(3, () => watched("catalog", () => api("catalog")));
await draw();
if (location.hash === "#files") document.getElementById("files")?.scrollIntoView();
const pause = seconds ?? 5;
setTimeout(repeat, pause * 1000, pause, () => (seconds || !drawnAt || troubles.page) && draw());
