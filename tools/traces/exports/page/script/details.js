// The right half of the panel, which describes the selection.

import { data, fullName, gaps, laneOfItem, lanes, needsOf, wordsOf } from "./data.js";
import { button, byId, factList, make, showBytes, showTime, sortableTable } from "./format.js";
import { copyable, lineOf, linkFacts, linkTo } from "./links.js";
import { LEGEND } from "./looks.js";
import { curveOf } from "./memory.js";
import { between, bringIntoView, goTo } from "./places.js";
import { spanDetails, stretchDetails } from "./spanDetails.js";
import { select, state } from "./state.js";
import { totalsByName } from "./totals.js";

const KEYS = [
  ["← →", "The previous or next span. With Shift, measure to it"],
  ["↑ ↓", "The nearest span in the row above or below"],
  [", .", "Back or forward along the critical path"],
  ["W S, or Ctrl and the wheel", "Zoom"],
  ["A D, or Shift and a drag", "Pan"],
  ["F, 0", "Zoom to the selection, or to the whole run"],
  ["/", "Search. Enter and Shift+Enter go through the matches"],
  ["Escape", "Clear the selection, and then the search"],
  ["Tab", "Reach the buttons that fold, pin and hide lanes"],
  ["A drag", "Add up a range. On the axis, it takes all lanes"],
  ["Shift and a click", "Measure between two spans"],
  ["?", "This list"],
];

/** @type {Record<string, string | undefined>} */
const GAP_CAUSES = {
  start: "The stream had no work yet",
  host: "The host was busy",
  blocked: "The host was blocked",
  await: "The host was in an await",
  event: "The stream waited for another",
  cores: "Another task held the cores",
  "copy engine": "Another task held the copy engine",
  ranks: "A collective waited for other ranks",
};

/** @type {Record<string, (...values: number[]) => Node[]>} */
const DETAILS = {
  none: helpDetails,
  keys: () => [make("h2", "", "Keys"), factList(KEYS.map(([key, text]) => [key, text]))],
  span: spanDetails,
  stretch: stretchDetails,
  gap: gapDetails,
  memory: memoryDetails,
  finding: findingDetails,
  area: areaDetails,
  pair: pairDetails,
};

export function showDetails() {
  const panel = byId("details");
  const focused = /** @type {HTMLElement | null} */ (document.activeElement);
  const hadFocus = panel.contains(focused);
  panel.replaceChildren(...DETAILS[state.selection.kind](...state.selection.values));
  panel.scrollTop = 0;
  if (hadFocus) {
    const again = panel.querySelector(`[data-key="${focused?.dataset.key}"]:enabled`);
    /** @type {HTMLElement} */ (again ?? byId("scroller")).focus({ preventScroll: true });
  }
}

function helpDetails() {
  const legend = LEGEND.map(([look, text]) => {
    const key = make("span", "key", text);
    key.style.borderColor = `var(--${look})`;
    return key;
  });
  const help =
    "Click a span, a gap or the memory for its details. Drag to add up a range. " +
    "Ctrl and the wheel zoom, and ? lists the keys.";
  const marks =
    "The pale part of a collective is its wait for other ranks. A dashed arrow is inferred. " +
    "A ? after a name marks a time with no measurement on this chip.";
  return [make("p", "", help), make("p", "", ...legend), make("p", "faint", marks)];
}

/** @param {number} gap */
function gapDetails(gap) {
  const [cause, why, fix, gain, total] = data.reasons[gaps.reason[gap]];
  const [next, blamed] = [gaps.next[gap], gaps.blamed[gap]];
  const length = showTime(gaps.end[gap] - gaps.start[gap]);
  const awaited = cause === "event" && blamed >= 0 ? needsOf(blamed) : [];
  const what = GAP_CAUSES[cause] ?? "The profile does not show why";
  return [
    make("h2", "", `Idle for ${length} on ${fullName(laneOfItem("stream", gap))}`),
    factList([
      ["cause", why ? `${what}. ${wordsOf(next).name} was delayed ${why}.` : `${what}.`],
      ["line", lineOf(blamed >= 0 ? blamed : next)],
      ["fix", fix && copyable(fix)],
      ["a fix gains", gain || (cause !== "start" && "no figure, since no what-if was run for it")],
      ...linkFacts("waited for", awaited.length ? awaited : blamed >= 0 ? [blamed] : []),
      ["next", linkTo(next)],
      ["like it", total],
    ]),
  ];
}

/**
 * @param {number} lane
 * @param {number} ns
 */
function memoryDetails(lane, ns) {
  const curve = curveOf(lane);
  const peakNs = curve.ns[curve.peakAt];
  const toPeak = () => {
    const end = curve.ns[curve.countUntil(peakNs)] ?? peakNs;
    goTo("memory", [lane, peakNs]);
    bringIntoView(peakNs, end, "pan");
  };
  const peak = `The peak is ${showBytes(curve.peak)}, at ${showTime(peakNs, 9)}. `;
  const where = data.groups[lanes[lane].group];
  return [
    make("h2", "", `${showBytes(curve.bytesAt(ns))} in use at ${showTime(ns, 9)} (${where})`),
    make("p", "", peak, button("", toPeak, "Go to the peak")),
    sortableTable(
      [{ title: "live tensor" }, { title: "size", show: showBytes }],
      curve.liveAt(ns),
      1,
    ),
  ];
}

/** @param {number} index */
function findingDetails(index) {
  const { text, fix, marks, isExact } = data.findings[index];
  const [headline, ...lines] = text.split("\n");
  const note = "The trace does not say which spans these were. Each line's first span is marked.";
  return [
    make("h2", "", headline),
    factList([
      ["fix", fix && copyable(fix)],
      ...marks.flatMap(([role, span]) => linkFacts(role, [span])),
    ]),
    make("pre", "faint", lines.filter((line) => !line.startsWith("  fix ")).join("\n")),
    make("p", "faint", isExact || !marks.length ? "" : note),
    button("", () => select("none"), "Clear"),
  ];
}

/**
 * @param {number[]} someLanes
 * @param {number} from
 * @param {number} to
 */
function totalsTable(someLanes, from, to) {
  const columns = [
    { title: "name" },
    { title: "kind" },
    { title: "count", show: String },
    { title: "total", show: showTime },
    { title: "mean", show: showTime },
  ];
  const chosen = someLanes.length ? someLanes : [...lanes.keys()];
  return sortableTable(columns, totalsByName(chosen, from, to), 3);
}

/**
 * @param {number} from
 * @param {number} to
 * @param {number[]} someLanes
 */
function areaDetails(from, to, ...someLanes) {
  const where =
    someLanes.length === 1 ? fullName(someLanes[0]) : `${someLanes.length || "all"} lanes`;
  const title = `${showTime(to - from)}, from ${showTime(from, 7)} to ${showTime(to, 7)}, on ${where}`;
  return [make("h2", "", title), totalsTable(someLanes, from, to)];
}

/** @param {number[]} pair */
function pairDetails(...pair) {
  const [from, to] = between(pair);
  const title = from <= to ? `${showTime(to - from)} between` : `${showTime(from - to)} of overlap`;
  return [
    make("h2", "", title),
    factList(linkFacts("the spans", pair)),
    totalsTable([], Math.min(from, to), Math.max(from, to)),
  ];
}
