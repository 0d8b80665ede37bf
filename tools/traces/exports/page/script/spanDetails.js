// The details of a span, and of a stretch of the critical path.

import {
  childrenOf,
  data,
  endOf,
  fullName,
  isWork,
  laneOf,
  lanes,
  needsOf,
  path,
  spans,
  startOf,
  waitersOf,
  wordsOf,
} from "./data.js";
import { button, factList, make, showBytes, showShare, showTime, sortableTable } from "./format.js";
import { lineOf, linkFacts, linkTo } from "./links.js";
import { pipeOf } from "./looks.js";
import { nextStretch, scrollTo, stepAlongPath, stretchOf, uncover } from "./places.js";
import { layout } from "./rows.js";
import { changed, show, state } from "./state.js";
import { coveredUntil, unionOf } from "./totals.js";

/** @typedef {import("./format.js").Fact} Fact */

/** @param {number} span */
export function spanDetails(span) {
  const { name, kind, basis, cause, shapes, dtypes, operator, inferred } = wordsOf(span);
  const parent = spans.parent[span];
  const children = childrenOf(span);
  const pipes = children.filter((each) => lanes[laneOf(each)].kind === "pipe");
  const isCall = lanes[laneOf(span)].kind === "host";
  const isLaunched = parent >= 0 && lanes[laneOf(parent)].kind === "host";
  const time = [showTime(spans.duration[span]), basis, `from ${showTime(startOf(span), 9)}`];
  return [
    make("h2", "", `${name} (${kind} on ${fullName(laneOf(span))})`),
    ...pathButtons(),
    factList([
      ["time", time.filter(Boolean).join(", ")],
      ...collectiveFacts(span),
      ["line", lineOf(span)],
      ["operator", operator],
      ["shapes", shapes],
      ["data types", dtypes],
      ...linkFacts(isLaunched ? "launched by" : "part of", parent >= 0 ? [parent] : []),
      ...linkFacts("launched", isCall ? children : []),
      ["queued", spans.queued[span] > 0 && `${showTime(spans.queued[span])} earlier`],
      ["last held by", !data.collectives[span] && cause],
      ...linkFacts(inferred ? "after (inferred)" : "after", needsOf(span)),
      ...linkFacts("needed by", waitersOf(span)),
    ]),
    ...(pipes.length ? pipeDetails(span, pipes) : []),
  ];
}

/** @param {number} stretch */
export function stretchDetails(stretch) {
  const span = path.span[stretch];
  const gapName = data.gapNames[path.gapName[stretch]];
  if (span >= 0 && !gapName) return spanDetails(span);
  const length = showTime(path.end[stretch] - path.start[stretch]);
  return [
    make("h2", "", `On the critical path: ${gapName ?? "the host"}`),
    ...pathButtons(),
    factList([
      ["time", `${length}, from ${showTime(path.start[stretch], 9)}`],
      ["line", span >= 0 && lineOf(span)],
      ["next", span >= 0 && linkTo(span)],
    ]),
  ];
}

function pathButtons() {
  const stretch = stretchOf(state.selection);
  if (stretch < 0) return [];
  const buttons = /** @type {const} */ ([-1, 1]).map((direction) => {
    const step = button("", () => stepAlongPath(direction), direction < 0 ? "‹ Back" : "Forward ›");
    step.disabled = nextStretch(direction) < 0;
    step.dataset.key = `path${direction}`;
    return step;
  });
  const length = showTime(path.end[stretch] - path.start[stretch]);
  return [make("div", "actions", ...buttons, `${length} of the critical path`)];
}

/**
 * @param {number} span
 * @returns {Fact[]}
 */
function collectiveFacts(span) {
  const collective = data.collectives[span];
  if (!collective) return [];
  const { waiting, absentWait, absentRank, last, ranks, bytes } = collective;
  const lastRank = data.groups[lanes[laneOf(last)].group];
  const isLate = startOf(last) > startOf(span);
  const absent = absentRank === null ? "a rank" : `rank ${absentRank}`;
  return [
    ["waiting", waiting > 0 && showTime(waiting)],
    [
      "late rank",
      isLate
        ? make(
            "span",
            "",
            `${lastRank}, by ${showTime(startOf(last) - startOf(span))}: `,
            linkTo(last),
          )
        : ranks > 1 && `none came after this one, of ${ranks}`,
    ],
    ["then waiting", absentWait > 0 && `${showTime(absentWait)} for ${absent}, not in the profile`],
    ["transfer", showTime(spans.duration[span] - waiting - absentWait)],
    ["size", bytes > 0 && showBytes(bytes)],
  ];
}

/**
 * The busiest pipe bounds a kernel, which cannot be shorter than that pipe's work.
 * @param {number} kernel
 * @param {number[]} pipeSpans
 */
function pipeDetails(kernel, pipeSpans) {
  /** @type {Map<number, number[]>} */
  const byLane = new Map();
  for (const span of pipeSpans.filter(isWork)) {
    const own = byLane.get(laneOf(span)) ?? [];
    byLane.set(laneOf(span), own);
    own.push(span);
  }
  const uses = [...byLane]
    .map(([lane, own]) => ({ lane, ns: coveredUntil(unionOf(own), Number.POSITIVE_INFINITY) }))
    .sort((a, b) => b.ns - a.ns);
  if (!uses.length) return [];
  const open = () => {
    for (const { lane } of uses) uncover(lane, 0);
    changed("rows");
    const { group } = lanes[uses[0].lane];
    scrollTo(
      layout.rows.find((row) => row.group === group && !row.isFixed),
      true,
    );
    const margin = spans.duration[kernel] / 30;
    show(startOf(kernel) - margin, endOf(kernel) + margin);
  };
  /** @param {number} lane */
  const workOf = (lane) => data.pipeWork[pipeOf(lanes[lane].name)] ?? "other work";
  const { lane, ns } = uses[0];
  const bound = `Bound by ${lanes[lane].name}: ${showTime(ns)} of ${workOf(lane)}. `;
  const rows = uses.map((use) => [
    `${lanes[use.lane].name}: ${workOf(use.lane)}`,
    use.ns,
    use.ns / spans.duration[kernel],
  ]);
  const columns = [
    { title: "pipe" },
    { title: "busy", show: showTime },
    { title: "share", show: showShare },
  ];
  return [
    make("p", "", bound, button("", open, "Open its pipes")),
    sortableTable(columns, rows, 1),
  ];
}
