// Where things are on the screen: the rows that folding, hiding and pinning leave, and the time axis.

import { data, firstWhere, indexes, laneOf, lanes, trackOf } from "./data.js";
import { byId } from "./format.js";
import { onChange, state } from "./state.js";

/**
 * @typedef {object} Row
 * @property {number} lane Its lane, or -1 for the heading of a group.
 * @property {number} group
 * @property {number[]} tracks The tracks drawn in it. A folded row has several.
 * @property {boolean} isFirst Whether it is its lane's first row, which has the label.
 * @property {boolean} isFixed Whether it stays at the top when the others scroll.
 * @property {number} offset Its distance from the top, before scrolling.
 * @property {number} height
 */

export const AXIS_HEIGHT = 22;
const HEIGHTS = { track: 20, group: 22, memory: 30, path: 16 };
/** A deeper lane draws the rest of its tracks in its last row, until it is opened. */
export const MOST_TRACKS = 4;
const RIGHT_MARGIN = 8;

export const layout = {
  rows: /** @type {Row[]} */ ([]),
  fixedHeight: AXIS_HEIGHT,
  fullHeight: 0,
  /** The edge between the labels and the timeline. */
  left: 0,
  width: 0,
  height: 0,
};

/** @type {Map<number, Row>} */
const rowOfTrack = new Map();
/** @type {number[][]} */
export const lanesOfGroup = data.groups.map(() => []);
for (const [at, lane] of lanes.entries()) lanesOfGroup[lane.group]?.push(at);

/**
 * @param {Pick<Row, "lane" | "group" | "tracks" | "isFirst" | "isFixed" | "height">} parts
 */
function addRow(parts) {
  const row = { ...parts, offset: layout.fullHeight };
  layout.rows.push(row);
  layout.fullHeight += row.height;
  for (const track of row.tracks) rowOfTrack.set(track, row);
}

/**
 * @param {number} lane
 * @param {boolean} isFixed
 */
function addLane(lane, isFixed) {
  const { kind, group } = lanes[lane];
  const all = indexes(lanes[lane].tracks);
  const count = state.opened.has(lane) ? all.length : Math.min(all.length, MOST_TRACKS);
  const height = kind === "memory" || kind === "path" ? HEIGHTS[kind] : HEIGHTS.track;
  for (let at = 0; at < Math.max(count, 1); at++) {
    const tracks = all.slice(at, at === count - 1 ? all.length : at + 1);
    addRow({ lane, group, tracks, isFirst: at === 0, isFixed, height });
  }
}

function arrange() {
  layout.rows = [];
  layout.fullHeight = AXIS_HEIGHT;
  rowOfTrack.clear();
  for (const [lane, { kind }] of lanes.entries()) {
    if (kind === "path" && state.showsPath) addLane(lane, true);
  }
  for (const lane of state.pinned) if (!state.hidden.has(lane)) addLane(lane, true);
  layout.fixedHeight = layout.fullHeight;
  for (const [group, all] of lanesOfGroup.entries()) {
    const own = all.filter((lane) => !state.hidden.has(lane) && !state.pinned.has(lane));
    if (!own.length) continue;
    const isFolded = state.folded.has(group);
    const tracks = isFolded ? summarisedTracks(own) : [];
    addRow({ lane: -1, group, tracks, isFirst: true, isFixed: false, height: HEIGHTS.group });
    if (!isFolded) for (const lane of own) addLane(lane, false);
  }
}

const MOST_SUMMARISED = 12;

/**
 * A folded group shows the work of its streams, or if it has none, that of its first lanes.
 * @param {number[]} own
 */
function summarisedTracks(own) {
  const streams = own.filter((lane) => lanes[lane].kind === "stream");
  const shown = (streams.length ? streams : own).filter((lane) => !lanes[lane].memory);
  return shown.slice(0, MOST_SUMMARISED).map((lane) => lanes[lane].tracks[0]);
}

export function measure() {
  const scroller = byId("scroller");
  layout.left = byId("labels").offsetWidth;
  layout.width = scroller.clientWidth;
  layout.height = scroller.clientHeight;
  byId("spacer").style.height = `${Math.max(layout.fullHeight, layout.height)}px`;
  state.top = Math.max(Math.min(state.top, layout.fullHeight - layout.height), 0);
}

onChange("rows", arrange);

export const nsPerPixel = () =>
  (state.to - state.from) / Math.max(layout.width - layout.left - RIGHT_MARGIN, 1);
/** @param {number} x */
export const timeAt = (x) => state.from + (x - layout.left) * nsPerPixel();
/** @param {number} ns */
export const xOf = (ns) => layout.left + (ns - state.from) / nsPerPixel();
/** @param {Row} row */
export const yOf = (row) => row.offset - (row.isFixed ? 0 : state.top);

/**
 * Returns the row that shows a span. In a folded group that is the heading, and if hidden, none.
 * @param {number} span
 */
export function rowOf(span) {
  const { group } = lanes[laneOf(span)];
  const heading = () => layout.rows.find((row) => row.lane < 0 && row.group === group);
  return rowOfTrack.get(trackOf(span)) ?? (state.folded.has(group) ? heading() : undefined);
}

/** @param {number} y */
export function rowAt(y) {
  const offset = y < layout.fixedHeight ? y : y + state.top;
  const { rows } = layout;
  const at = firstWhere(0, rows.length, (each) => rows[each].offset + rows[each].height > offset);
  return y < AXIS_HEIGHT ? undefined : rows.at(at);
}

/** Returns the rows on the screen. The fixed ones come last, since they cover the others. */
export function visibleRows() {
  const { rows, fixedHeight, height } = layout;
  const fixed = firstWhere(0, rows.length, (at) => !rows[at].isFixed);
  const first = firstWhere(
    fixed,
    rows.length,
    (at) => yOf(rows[at]) + rows[at].height > fixedHeight,
  );
  const end = firstWhere(first, rows.length, (at) => yOf(rows[at]) >= height);
  return [...rows.slice(first, end), ...rows.slice(0, fixed)];
}
