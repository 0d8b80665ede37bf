// The names at the left of the rows, with their shares and their buttons to fold, pin and hide.

import { data, fullName, lanes } from "./data.js";
import { button, byId, make, showBytes, showShare } from "./format.js";
import { curveOf } from "./memory.js";
import { AXIS_HEIGHT, lanesOfGroup, MOST_TRACKS, visibleRows, yOf } from "./rows.js";
import { changed, state, toggle } from "./state.js";
import { busyShare } from "./totals.js";

/** @typedef {import("./rows.js").Row} Row */

/** @type {Map<Row, HTMLElement>} */
let shownLabels = new Map();

const corner = make(
  "div",
  "row fixed",
  make("span", "name", ""),
  make("span", "share", "busy / idle"),
);
corner.style.height = `${AXIS_HEIGHT}px`;
byId("labels").append(corner);

/** Only the rows on the screen have labels. A label is kept while it is there, as is its focus. */
export function updateLabels() {
  const focused = /** @type {HTMLElement | null} */ (document.activeElement)?.dataset.key;
  const rows = visibleRows().filter((row) => row.isFirst || row.isFixed);
  const labels = new Map(rows.map((row) => [row, shownLabels.get(row) ?? labelOf(row)]));
  for (const [row, label] of shownLabels) if (!labels.has(row)) label.remove();
  let previous = /** @type {HTMLElement} */ (corner);
  for (const [row, label] of [...labels].sort(([a], [b]) => a.offset - b.offset)) {
    if (!label.isConnected) previous.after(label);
    label.style.top = `${yOf(row)}px`;
    updateShare(row, label);
    previous = label;
  }
  shownLabels = labels;
  if (focused && document.activeElement === document.body) {
    const again = byId("labels").querySelector(`[data-key="${focused}"]`) ?? byId("scroller");
    /** @type {HTMLElement} */ (again).focus({ preventScroll: true });
  }
  byId("unhide").hidden = !state.hidden.size;
  byId("unhide").textContent = `Show ${state.hidden.size} hidden`;
}

/** @param {Row} row */
function labelOf(row) {
  const label = make("div", row.lane < 0 ? "row group" : row.isFixed ? "row fixed" : "row");
  label.style.height = `${row.height}px`;
  if (row.isFirst) label.append(...(row.lane < 0 ? groupParts(row) : laneParts(row)));
  for (const [at, part] of [...label.querySelectorAll("button")].entries()) {
    part.dataset.key = `${row.group} ${row.lane} ${at}`;
  }
  return label;
}

/** @param {Row} row */
function groupParts({ group }) {
  const isFolded = state.folded.has(group);
  const text = `${isFolded ? "▸" : "▾"} ${data.groups[group]}`;
  const name = button("name", () => toggle(state.folded, group), text);
  name.ariaExpanded = String(!isFolded);
  name.title = data.groups[group];
  const hide = () => {
    for (const lane of lanesOfGroup[group]) state.hidden.add(lane);
    changed("rows");
  };
  return [name, button("tool", hide, "hide"), make("span", "share")];
}

/** @param {Row} row */
function laneParts({ lane, isFixed }) {
  const { kind, tracks } = lanes[lane];
  const text = isFixed ? fullName(lane) : lanes[lane].name;
  const isOpened = state.opened.has(lane);
  const name =
    tracks[1] - tracks[0] > MOST_TRACKS
      ? button("name", () => toggle(state.opened, lane), `${isOpened ? "▾" : "▸"} ${text}`)
      : make("span", "name", text);
  name.title = fullName(lane);
  if (kind === "path") return [name];
  const pin = button("tool", () => toggle(state.pinned, lane), isFixed ? "unpin" : "pin");
  const hide = button("tool", () => toggle(state.hidden, lane), "hide");
  return [name, pin, hide, make("span", "share")];
}

/**
 * The shares are those of the time on the screen. A group's are those of all its streams together.
 * @param {Row} row
 * @param {HTMLElement} label
 */
function updateShare(row, label) {
  const share = label.querySelector(".share");
  const kind = lanes[row.lane]?.kind;
  const streams = () => lanesOfGroup[row.group].filter((lane) => lanes[lane].kind === "stream");
  const own = kind ? [row.lane] : streams();
  if (!share || kind === "range" || !own.length) return;
  const busy = kind === "memory" ? 0 : busyShare(own, state.from, state.to);
  share.textContent =
    kind === "memory"
      ? `peak ${showBytes(curveOf(row.lane).peak)}`
      : `${showShare(busy)} / ${showShare(1 - busy)}`;
}
