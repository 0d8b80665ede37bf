// The trace, as data.py writes it, and the questions that the other modules ask about it.

/** @typedef {[string, string]} Packed The name of a typed array, and its bytes in base64. */
/** @typedef {ArrayLike<number> & Iterable<number>} Column */
/** @typedef {[number, number]} Interval A first and an end: of times, or of indexes. */
/** @typedef {[string, number[]]} Place A kind of selection, and its values. */
/**
 * @typedef {object} Lane
 * @property {string} name
 * @property {"path" | "stream" | "blocking" | "memory" | "host" | "range" | "pipe"} kind
 * @property {number} group An index into `groups`, or -1 for a critical path.
 * @property {Interval} tracks Its part of `tracks`.
 * @property {Interval} items Its part of `gaps`, or for a critical path of `path`.
 * @property {{ns: Packed, bytes: Packed, name: Packed, names: string[]} | null} memory
 */
/**
 * @typedef {object} Collective
 * @property {number} waiting The time until its last rank arrived.
 * @property {number} absentWait The time that it then waited for a rank outside the profile.
 * @property {number | null} absentRank
 * @property {number} last The span of the rank that arrived last.
 * @property {number} ranks
 * @property {number} bytes
 * @property {number} stretch Its piece of the critical path, on whichever rank, or -1.
 */
/**
 * @typedef {object} Finding
 * @property {string} severity
 * @property {string} fix
 * @property {string} text
 * @property {[string, number][]} marks A label and a span for each side.
 * @property {boolean} isExact Whether those are the very spans, and not just from their lines.
 */
/** @typedef {{text: string, figure: string, place: Place | null, search: string}} Item */
/**
 * @typedef {object} Data
 * @property {string[]} groups
 * @property {Lane[]} lanes
 * @property {Interval[]} tracks The spans of each track, which are sorted and do not overlap.
 * @property {Record<string, Packed>} spans
 * @property {Record<string, Packed>} gaps
 * @property {Record<string, Packed>} path
 * @property {[...string[], boolean][]} words
 * @property {string[][]} reasons
 * @property {string[]} gapNames
 * @property {Record<number, Collective | undefined>} collectives By span.
 * @property {Record<string, string | undefined>} pipeWork
 * @property {string[]} notes
 * @property {{title: string, items: Item[]}[]} overview
 * @property {Finding[]} findings
 * @property {[number, number, number][]} steps The number, start and end of each.
 * @property {Interval} window
 * @property {Interval} extent
 */

/** @type {Data} */
export const data = JSON.parse(document.getElementById("data")?.textContent ?? "");

/** @type {Record<string, new (buffer: ArrayBuffer) => Column>} */
const ARRAYS = {
  Uint8: Uint8Array,
  Uint16: Uint16Array,
  Int16: Int16Array,
  Uint32: Uint32Array,
  Int32: Int32Array,
  Float64: Float64Array,
};

/** @param {Packed} packed */
export function unpack([type, text]) {
  const binary = atob(text);
  const bytes = new Uint8Array(binary.length);
  for (let at = 0; at < bytes.length; at++) bytes[at] = binary.charCodeAt(at);
  return new ARRAYS[type](bytes.buffer);
}

/** @param {Record<string, Packed>} table */
function unpackAll(table) {
  return Object.fromEntries(Object.entries(table).map(([name, each]) => [name, unpack(each)]));
}

/** A span is an index into these: start, duration, words, queued, parent, and firstLink. */
export const spans = unpackAll(data.spans);
/** The streams' idle gaps: start, end, next, blamed and reason. */
export const gaps = unpackAll(data.gaps);
/** The stretches of the critical path: start, end, span and gapName. */
export const path = unpackAll(data.path);
export const { lanes, tracks } = data;

export const words = data.words.map((row) => {
  const [name, commonName, kind, basis, cause, shapes, dtypes, operator, line, source] =
    row.map(String);
  const inferred = row.at(-1) === true;
  return { name, commonName, kind, basis, cause, shapes, dtypes, operator, line, source, inferred };
});

const WAIT_KINDS = ["wait", "await", "blocked", "record", "mark"];
const areWork = words.map(({ kind }) => !WAIT_KINDS.includes(kind));
const laneOfTrack = new Int32Array(tracks.length);
for (const [lane, { tracks: own }] of lanes.entries()) laneOfTrack.fill(lane, ...own);

/** @param {number} span */
export const wordsOf = (span) => words[spans.words[span]];
/** @param {number} span */
export const startOf = (span) => spans.start[span];
/** @param {number} span */
export const endOf = (span) => spans.start[span] + spans.duration[span];
/** @param {number} span */
export const isWork = (span) => areWork[spans.words[span]];
/** @param {number} span */
export const trackOf = (span) => firstWhere(0, tracks.length, (at) => tracks[at][1] > span);
/** @param {number} span */
export const laneOf = (span) => laneOfTrack[trackOf(span)];
/** @param {Interval} interval */
export const indexes = ([first, end]) => Array.from({ length: end - first }, (_, at) => first + at);
/** @param {number} lane */
export const fullName = (lane) =>
  [data.groups[lanes[lane].group], lanes[lane].name].filter(Boolean).join(", ");

/**
 * Returns the first index from `low` on for which `isPast` holds, and goes on holding, or `high`.
 * @param {number} low
 * @param {number} high
 * @param {(at: number) => boolean} isPast
 */
export function firstWhere(low, high, isPast) {
  let [first, end] = [low, high];
  while (first < end) {
    const middle = (first + end) >> 1;
    if (isPast(middle)) end = middle;
    else first = middle + 1;
  }
  return first;
}

/**
 * Returns the spans that a span waited for.
 * @param {number} span
 */
export function needsOf(span) {
  return indexes([spans.firstLink[span], spans.firstLink[span + 1]]).map((at) => spans.links[at]);
}

/**
 * Returns the spans that waited for a span.
 * @param {number} span
 */
export function waitersOf(span) {
  const count = spans.start.length;
  return whereEqual(spans.links, span).map((link) =>
    firstWhere(0, count, (at) => spans.firstLink[at + 1] > link),
  );
}

/**
 * Returns the tasks that a call launched, or the pipes' spans or the parts of a task.
 * @param {number} span
 */
export const childrenOf = (span) => whereEqual(spans.parent, span);

/**
 * @param {Column} column
 * @param {number} value
 */
export function whereEqual(column, value) {
  const found = [];
  for (let at = 0; at < column.length; at++) if (column[at] === value) found.push(at);
  return found;
}

/**
 * Returns the lane of a kind that holds a gap or a stretch.
 * @param {Lane["kind"]} kind
 * @param {number} item
 */
export function laneOfItem(kind, item) {
  return lanes.findIndex((lane) => lane.kind === kind && lane.items[1] > item);
}
