// The canvas, and the shapes that are drawn on it.

import { firstWhere } from "./data.js";
import { byId } from "./format.js";
import { colours } from "./looks.js";
import { layout, nsPerPixel, xOf } from "./rows.js";
import { state } from "./state.js";

export const canvas = /** @type {HTMLCanvasElement} */ (byId("canvas"));
export const pen = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
export const CHARACTER_WIDTH = 6.7;

export function clearCanvas() {
  const ratio = window.devicePixelRatio;
  const [width, height] = [layout.width, layout.height].map((size) => Math.round(size * ratio));
  if (canvas.width !== width || canvas.height !== height) {
    Object.assign(canvas, { width, height });
    Object.assign(canvas.style, { width: `${layout.width}px`, height: `${layout.height}px` });
  }
  pen.setTransform(ratio, 0, 0, ratio, 0, 0);
  pen.font = "11px ui-monospace, monospace";
  pen.textBaseline = "middle";
  fill("paper", 0, 0, layout.width, layout.height);
}

/**
 * @param {string} look
 * @param {number} x
 * @param {number} y
 * @param {number} width
 * @param {number} height
 */
export function fill(look, x, y, width, height) {
  pen.fillStyle = colours[look];
  pen.fillRect(x, y, width, height);
}

/**
 * Returns the left edge and the width of an interval, cut to the screen and at least a pixel wide.
 * @param {number} from
 * @param {number} to
 */
export function pixelsOf(from, to) {
  const left = Math.max(xOf(from), layout.left - 2);
  return [left, Math.max(Math.min(xOf(to), layout.width + 2) - left, 1)];
}

/**
 * Visits about one of some sorted intervals for each pixel, so that any trace is as quick to draw.
 * Of those that share a pixel, it takes the one that reaches beyond it, since that is the longest.
 * @param {import("./data.js").Interval} items
 * @param {(at: number) => number} start
 * @param {(at: number) => number} end
 * @param {(at: number, x: number, width: number) => void} visit
 */
export function eachVisible([first, last], start, end, visit) {
  const { from, to } = state;
  const step = nsPerPixel();
  const mostPixels = layout.width - layout.left;
  let at = firstWhere(first, last, (each) => end(each) >= from);
  while (at < last && start(at) <= to) {
    const left = Math.max((start(at) - from) / step, -1);
    const right = Math.min((end(at) - from) / step, mostPixels);
    visit(at, layout.left + left, Math.max(right - left, 1));
    const covered = from + (Math.floor(right) + 1) * step;
    const next = at + 1;
    // The search widens step by step, since the next one to draw is usually near.
    let reach = 1;
    while (next + reach < last && end(next + reach) < covered) reach *= 4;
    at = firstWhere(next, Math.min(next + reach, last), (each) => end(each) >= covered);
  }
}

/**
 * @param {[number, number]} source
 * @param {[number, number]} target
 * @param {boolean} isDashed
 */
export function drawArrow([x1, y1], [x2, y2], isDashed) {
  const angle = Math.atan2(y2 - y1, x2 - x1);
  pen.strokeStyle = colours.ink;
  pen.fillStyle = colours.ink;
  pen.setLineDash(isDashed ? [4, 3] : []);
  pen.beginPath();
  pen.moveTo(x1, y1);
  pen.lineTo(x2, y2);
  pen.stroke();
  pen.setLineDash([]);
  pen.beginPath();
  pen.moveTo(x2, y2);
  for (const turn of [-0.4, 0.4]) {
    pen.lineTo(x2 - 7 * Math.cos(angle + turn), y2 - 7 * Math.sin(angle + turn));
  }
  pen.fill();
}

/**
 * Draws a word on a patch of the accent colour, inside the timeline.
 * @param {string} text
 * @param {number} x
 * @param {number} y
 */
export function drawTag(text, x, y) {
  const width = pen.measureText(text).width + 8;
  const left = Math.min(Math.max(x, layout.left), layout.width - width);
  fill("accent", left, y, width, 15);
  pen.fillStyle = colours.paper;
  pen.fillText(text, left + 4, y + 8);
}
