// A device's memory over time.

import { firstWhere, lanes, unpack } from "./data.js";

const BLOCK = 256;

class Curve {
  /** @param {NonNullable<import("./data.js").Lane["memory"]>} packed */
  constructor(packed) {
    this.ns = unpack(packed.ns);
    /** The bytes in use after each change. */
    this.bytes = unpack(packed.bytes);
    this.name = unpack(packed.name);
    this.names = packed.names;
    /** The most bytes in each block of changes, so that a wide pixel is quick to draw. */
    this.blockPeaks = new Float64Array(Math.ceil(this.ns.length / BLOCK));
    this.peakAt = 0;
    for (let at = 0; at < this.ns.length; at++) {
      const block = Math.floor(at / BLOCK);
      this.blockPeaks[block] = Math.max(this.blockPeaks[block], this.bytes[at]);
      if (this.bytes[at] > this.bytes[this.peakAt]) this.peakAt = at;
    }
    this.peak = this.bytes[this.peakAt];
  }

  /**
   * Returns how many changes have happened by a time.
   * @param {number} ns
   */
  countUntil(ns) {
    return firstWhere(0, this.ns.length, (at) => this.ns[at] > ns);
  }

  /**
   * Returns the most bytes in use in an interval, however briefly.
   * @param {number} from
   * @param {number} to
   */
  mostBetween(from, to) {
    const end = this.countUntil(to);
    let most = 0;
    for (let at = Math.max(this.countUntil(from) - 1, 0); at < end; ) {
      const isWholeBlock = at % BLOCK === 0 && at + BLOCK <= end;
      most = Math.max(most, isWholeBlock ? this.blockPeaks[at / BLOCK] : this.bytes[at]);
      at += isWholeBlock ? BLOCK : 1;
    }
    return most;
  }

  /**
   * Returns how many changes have happened at a time. Of several in one instant, the peak counts.
   * @param {number} ns
   */
  countAt(ns) {
    return ns === this.ns[this.peakAt] ? this.peakAt + 1 : this.countUntil(ns);
  }

  /** @param {number} ns */
  bytesAt(ns) {
    return this.bytes[this.countAt(ns) - 1] ?? 0;
  }

  /**
   * Returns a row of name and bytes for each name that holds memory at a time. A profile may free
   * memory under another name than it allocated it, and one negative row has all such frees.
   * @param {number} ns
   */
  liveAt(ns) {
    const sizes = new Float64Array(this.names.length);
    for (let at = 0, count = this.countAt(ns); at < count; at++) {
      sizes[this.name[at]] += this.bytes[at] - (this.bytes[at - 1] ?? 0);
    }
    const rows = this.names.flatMap((name, at) => (sizes[at] > 0 ? [[name, sizes[at]]] : []));
    const unmatched = sizes.reduce((sum, size) => sum + Math.min(size, 0), 0);
    return unmatched ? [...rows, ["freed, but the profile does not say which", unmatched]] : rows;
  }
}

/** @type {Map<number, Curve>} */
const curves = new Map();

/** @param {number} lane */
export function curveOf(lane) {
  const packed = lanes[lane].memory;
  if (!packed) throw new Error(`expected a lane of memory, found ${lanes[lane].kind}`);
  const curve = curves.get(lane) ?? new Curve(packed);
  curves.set(lane, curve);
  return curve;
}
