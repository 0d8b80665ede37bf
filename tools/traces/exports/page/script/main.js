// Starts the page, and connects its controls.

import { data } from "./data.js";
import { showDetails } from "./details.js";
import { draw } from "./draw.js";
import { byId, inputById, showTime } from "./format.js";
import { listenToKeys } from "./keys.js";
import { updateLabels } from "./labels.js";
import { readColours } from "./looks.js";
import { showOverview } from "./overview.js";
import { listenToPointer } from "./pointer.js";
import { measure } from "./rows.js";
import { searchFor } from "./search.js";
import { address, changed, onChange, restore, select, show, state } from "./state.js";

const SAVE_DELAY_MS = 150;
const LEAST_PANEL_HEIGHT = 30;
const LEAST_TIMELINE_HEIGHT = 160;

let isDrawDue = false;
let saveTimer = 0;

function render() {
  isDrawDue = false;
  measure();
  if (Math.abs(byId("scroller").scrollTop - state.top) >= 1) byId("scroller").scrollTop = state.top;
  inputById("critical").checked = state.showsPath;
  inputById("arrows").checked = state.showsArrows;
  updateLabels();
  draw();
}

/** Browsers limit how often an address may change, and a notebook's frame has none of its own. */
function saveAddress() {
  if (location.protocol !== "about:") history.replaceState(null, "", address());
}

function scheduleRender() {
  if (!isDrawDue) requestAnimationFrame(render);
  isDrawDue = true;
  clearTimeout(saveTimer);
  saveTimer = setTimeout(saveAddress, SAVE_DELAY_MS);
}

function connectHeader() {
  byId("search").oninput = () => searchFor(inputById("search").value);
  byId("fit").onclick = () => show(...data.window);
  byId("keys").onclick = () => select("keys");
  byId("critical").onchange = () => {
    state.showsPath = inputById("critical").checked;
    changed("rows");
  };
  byId("arrows").onchange = () => {
    state.showsArrows = inputById("arrows").checked;
    changed("view");
  };
  byId("unhide").onclick = () => {
    state.hidden.clear();
    changed("rows");
  };
}

/** Picking a step zooms to it, and adds up its time. */
function connectSteps() {
  const list = /** @type {HTMLSelectElement} */ (byId("step"));
  const texts = data.steps.map(([number, from, to]) => `Step ${number}: ${showTime(to - from)}`);
  for (const text of ["All steps", ...texts]) list.append(new Option(text));
  list.hidden = !texts.length;
  list.onchange = () => {
    const [number, from, to] = data.steps[list.selectedIndex - 1] ?? [-1, ...data.window];
    show(from, to);
    if (number < 0) select("none");
    else select("area", from, to);
  };
  onChange("selection", () => {
    const { kind, values } = state.selection;
    const picked = data.steps.findIndex(([, from, to]) => from === values[0] && to === values[1]);
    list.selectedIndex = kind === "area" ? picked + 1 : 0;
  });
}

function connectSplitter() {
  const splitter = byId("splitter");
  /** @param {number} height */
  const resize = (height) => {
    const most = window.innerHeight - LEAST_TIMELINE_HEIGHT;
    byId("panel").style.height = `${Math.max(Math.min(height, most), LEAST_PANEL_HEIGHT)}px`;
  };
  splitter.onpointerdown = (down) => {
    const height = byId("panel").offsetHeight;
    splitter.setPointerCapture(down.pointerId);
    splitter.onpointermove = (move) => resize(height + down.clientY - move.clientY);
  };
  splitter.onlostpointercapture = () => {
    splitter.onpointermove = null;
  };
  splitter.onkeydown = ({ key }) => {
    const by = { ArrowUp: 30, ArrowDown: -30 }[key];
    if (by) resize(byId("panel").offsetHeight + by);
  };
}

onChange("view", scheduleRender);
onChange("selection", showDetails);
byId("scroller").onscroll = () => {
  state.top = byId("scroller").scrollTop;
  changed("view");
};
new ResizeObserver(scheduleRender).observe(byId("scroller"));
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => {
  readColours();
  scheduleRender();
});
window.onhashchange = () => restore(location.hash);
connectHeader();
connectSteps();
connectSplitter();
listenToPointer();
listenToKeys();
readColours();
showOverview();
restore(location.hash);
render();
