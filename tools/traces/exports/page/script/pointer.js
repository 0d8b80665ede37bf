// The mouse on the timeline: hovering, clicking, dragging and the wheel.

import {
  data,
  endOf,
  firstWhere,
  fullName,
  gaps,
  indexes,
  isWork,
  laneOf,
  lanes,
  path,
  spans,
  startOf,
  tracks,
  wordsOf,
} from "./data.js";
import { byId, showBytes, showTime } from "./format.js";
import { curveOf } from "./memory.js";
import { canvas } from "./pen.js";
import { AXIS_HEIGHT, lanesOfGroup, layout, nsPerPixel, rowAt, timeAt } from "./rows.js";
import { changed, select, show, state, zoom } from "./state.js";

const NEAR_PIXELS = 2;
const CLICK_PIXELS = 4;

/**
 * Returns the span of some tracks that is nearest to a time, and its distance. Work wins a tie.
 * @param {number[]} someTracks
 * @param {number} ns
 * @param {(span: number) => boolean} fits
 */
export function nearestSpan(someTracks, ns, fits = () => true) {
  let best = { span: -1, distance: Number.POSITIVE_INFINITY };
  for (const track of someTracks) {
    const [first, end] = tracks[track];
    const at = firstWhere(first, end, (each) => endOf(each) >= ns);
    for (const span of indexes([Math.max(at - 3, first), Math.min(at + 3, end)]).filter(fits)) {
      const distance = Math.max(startOf(span) - ns, ns - endOf(span), 0);
      if (distance < best.distance || (distance === best.distance && isWork(span))) {
        best = { span, distance };
      }
    }
  }
  return best;
}

/**
 * Returns what a click at a point would select. A stream's wait stands for the gap that it makes.
 * @param {number} x
 * @param {number} y
 * @returns {import("./data.js").Place}
 */
function placeAt(x, y) {
  const row = rowAt(y);
  const ns = timeAt(x);
  const lane = lanes[row?.lane ?? -1];
  if (!row) return ["none", []];
  if (lane?.kind === "memory") {
    const curve = curveOf(row.lane);
    const peakNs = curve.ns[curve.peakAt];
    const isAtPeak = Math.abs(peakNs - ns) < NEAR_PIXELS * nsPerPixel();
    return ["memory", [row.lane, isAtPeak ? peakNs : Math.round(ns)]];
  }
  const { start, end } = lane?.kind === "path" ? path : gaps;
  const [first, last] = lane?.items ?? [0, 0];
  const item = firstWhere(first, last, (at) => end[at] >= ns);
  const isInItem = item < last && start[item] <= ns;
  if (lane?.kind === "path") return isInItem ? ["stretch", [item]] : ["none", []];
  const work = nearestSpan(row.tracks, ns, isWork);
  const any = nearestSpan(row.tracks, ns);
  const near = NEAR_PIXELS * nsPerPixel();
  if (work.distance <= near) return ["span", [work.span]];
  if (isInItem && row.isFirst) return ["gap", [item]];
  return any.distance <= near ? ["span", [any.span]] : ["none", []];
}

/** @param {import("./data.js").Place} place */
function tooltipOf([kind, [index, ns]]) {
  /** @param {number} span */
  const ofSpan = (span) =>
    `${wordsOf(span).name}\n${showTime(spans.duration[span])} on ${fullName(laneOf(span))}`;
  if (kind === "span") return ofSpan(index);
  if (kind === "gap") return `Idle for ${showTime(gaps.end[index] - gaps.start[index])}`;
  if (kind === "memory") return `${showBytes(curveOf(index).bytesAt(ns))} in use`;
  if (kind !== "stretch") return "";
  return (
    data.gapNames[path.gapName[index]] ?? (path.span[index] < 0 ? "" : ofSpan(path.span[index]))
  );
}

/** @param {PointerEvent} event */
function hover(event) {
  const tooltip = byId("tooltip");
  tooltip.textContent = tooltipOf(placeAt(event.offsetX, event.offsetY));
  tooltip.hidden = !tooltip.textContent;
  tooltip.style.left = "0";
  const left = Math.min(event.clientX + 12, window.innerWidth - tooltip.offsetWidth - 4);
  Object.assign(tooltip.style, { left: `${left}px`, top: `${event.clientY + 16}px` });
}

/**
 * Returns the lanes between two heights. None stands for all, which a drag on the axis takes.
 * @param {number[]} heights
 */
function lanesBetween(heights) {
  if (Math.min(...heights) < AXIS_HEIGHT) return [];
  const last = layout.rows.length - 1;
  const ends = heights.map((y) => layout.rows.indexOf(rowAt(y) ?? layout.rows[last]));
  const rows = layout.rows.slice(Math.min(...ends), Math.max(...ends) + 1);
  const chosen = rows.flatMap(({ lane, group }) =>
    lane >= 0 ? [lane] : state.folded.has(group) ? lanesOfGroup[group] : [],
  );
  return [...new Set(chosen)].filter((lane) => lanes[lane].tracks[1] > lanes[lane].tracks[0]);
}

/** @param {PointerEvent} down */
function press(down) {
  const start = { ns: timeAt(down.offsetX), top: state.top, from: state.from, to: state.to };
  const pans = down.shiftKey || down.button === 1 || down.pointerType === "touch";
  let isDrag = false;
  if (down.button === 2) return;
  byId("tooltip").hidden = true;
  canvas.setPointerCapture(down.pointerId);
  canvas.onpointermove = (move) => {
    const [dx, dy] = [move.clientX - down.clientX, move.clientY - down.clientY];
    isDrag ||= Math.abs(dx) + (pans ? Math.abs(dy) : 0) > CLICK_PIXELS;
    if (isDrag && pans) {
      state.top = start.top - dy;
      show(start.from - dx * nsPerPixel(), start.to - dx * nsPerPixel());
    } else if (isDrag) {
      const ns = Math.min(Math.max(timeAt(down.offsetX + dx), state.from), state.to);
      const times = [Math.min(start.ns, ns), Math.max(start.ns, ns)].map(Math.round);
      const chosen = lanesBetween([down.offsetY, down.offsetY + dy]);
      state.selection = { kind: "area", values: [...times, ...chosen] };
      changed("view"); // The totals wait until the drag ends.
    }
  };
  canvas.onpointerup = () => {
    release();
    if (!isDrag) click(placeAt(down.offsetX, down.offsetY), down.shiftKey);
    else if (!pans) changed("selection");
  };
}

function release() {
  canvas.onpointermove = hover;
  canvas.onpointerup = null;
}

/**
 * @param {import("./data.js").Place} place
 * @param {boolean} adds
 */
function click([kind, values], adds) {
  const before = state.selection;
  if (adds && kind === "span" && ["span", "pair"].includes(before.kind)) {
    select("pair", before.values[0], values[0]);
  } else select(kind, ...values);
}

/**
 * As in Perfetto, the wheel alone scrolls the lanes. A pinch arrives as Ctrl and the wheel.
 * @param {WheelEvent} event
 */
function turnWheel(event) {
  const scale = event.deltaMode ? 30 : 1;
  const sideways = event.shiftKey ? event.deltaX || event.deltaY : event.deltaX;
  if (event.ctrlKey || event.metaKey) {
    zoom(timeAt(event.offsetX), Math.exp((event.deltaY * scale) / 300));
  } else if (event.shiftKey || Math.abs(event.deltaX) > Math.abs(event.deltaY)) {
    const ns = sideways * scale * nsPerPixel();
    show(state.from + ns, state.to + ns);
  } else return;
  event.preventDefault();
}

export function listenToPointer() {
  release();
  canvas.onpointerdown = press;
  canvas.onpointercancel = release;
  canvas.onpointerleave = () => {
    byId("tooltip").hidden = true;
  };
  canvas.addEventListener("wheel", turnWheel, { passive: false });
}
