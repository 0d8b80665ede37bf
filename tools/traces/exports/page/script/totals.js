// Sums over spans: how busy a lane is, and the totals by name in an interval.

import { endOf, firstWhere, indexes, isWork, lanes, startOf, tracks, wordsOf } from "./data.js";

/** @typedef {{starts: number[], ends: number[], before: number[]}} Union `before` is a running sum. */

/** @param {number[]} someSpans */
export function unionOf(someSpans) {
  const starts = Float64Array.from(someSpans, startOf).sort();
  const ends = Float64Array.from(someSpans, endOf).sort();
  /** @type {Union} */
  const union = { starts: [], ends: [], before: [0] };
  for (let at = 0; at < starts.length; at++) {
    if (!at || starts[at] > ends[at - 1]) union.starts.push(starts[at]);
    if (at + 1 === starts.length || starts[at + 1] > ends[at]) {
      const count = union.ends.length;
      union.before.push(union.before[count] + ends[at] - union.starts[count]);
      union.ends.push(ends[at]);
    }
  }
  return union;
}

/**
 * @param {Union} union
 * @param {number} ns
 */
export function coveredUntil({ starts, ends, before }, ns) {
  const at = firstWhere(0, ends.length, (each) => ends[each] > ns);
  return before[at] + (at < ends.length ? Math.max(ns - starts[at], 0) : 0);
}

/** @type {Map<string, Union>} */
const unions = new Map();

/**
 * Returns the share of an interval in which any of some lanes works.
 * @param {number[]} someLanes
 * @param {number} from
 * @param {number} to
 */
export function busyShare(someLanes, from, to) {
  const key = someLanes.join();
  let union = unions.get(key);
  if (!union) {
    const own = someLanes.flatMap((lane) => indexes(lanes[lane].tracks));
    union = unionOf(own.flatMap((track) => indexes(tracks[track]).filter(isWork)));
    unions.set(key, union);
  }
  return (coveredUntil(union, to) - coveredUntil(union, from)) / (to - from);
}

/**
 * Returns a row of name, kind, count, total and mean for each name. A span on an edge is cut.
 * @param {number[]} someLanes
 * @param {number} from
 * @param {number} to
 */
export function totalsByName(someLanes, from, to) {
  /** @type {Map<ReturnType<typeof wordsOf>, [number, number]>} */
  const byWords = new Map();
  for (const track of someLanes.flatMap((lane) => indexes(lanes[lane].tracks))) {
    const [first, end] = tracks[track];
    let span = firstWhere(first, end, (at) => endOf(at) > from);
    for (; span < end && startOf(span) < to; span++) {
      const sums = byWords.get(wordsOf(span)) ?? [0, 0];
      sums[0] += 1;
      sums[1] += Math.min(endOf(span), to) - Math.max(startOf(span), from);
      byWords.set(wordsOf(span), sums);
    }
  }
  /** @type {Map<string, [string, string, number, number]>} */
  const byName = new Map();
  for (const [{ commonName, kind }, [count, ns]] of byWords) {
    const row = byName.get(`${kind} ${commonName}`) ?? [commonName, kind, 0, 0];
    byName.set(`${kind} ${commonName}`, [commonName, kind, row[2] + count, row[3] + ns]);
  }
  return [...byName.values()].map((row) => [...row, row[3] / row[2]]);
}
