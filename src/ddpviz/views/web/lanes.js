// A lane for each rank and a column for each step. Drawn once: a step only moves the cursor.
import { ICONS, h, icon } from "./dom.js";
import { drawCounter, drawHit, drawKey, drawRank, drawValue } from "./marks.js";

const ROOMY_RANKS = 4;
const FATES = {
  intact: { tone: "good", legend: "saved for backward" },
  open: { tone: "idle", legend: "saved, never used" },
  harmless: { tone: "good", legend: "written to, no harm" },
  broken: { tone: "bad", legend: "overwritten, with a bump" },
  wrong: { tone: "warn", legend: "changed, then read" },
};

export function drawLanes(track, ranks, onChoose) {
  const { bars, columns: drawn } = track.drawing;
  const frames = track.frames.map((frame, at) => ({ ...frame, ...drawn[at] }));
  const barRows = Math.max(0, ...bars.map((bar) => bar.row + 1));
  const cursor = h(".cursor");
  const veil = h(".veil");
  const names = ranks.map((rank, lane) => place(drawName(rank, track, barRows), lane, -1));
  const columns = frames.map((frame, at) => drawColumn(frame, at, ranks, () => onChoose(at)));
  const grid = h(
    ranks.length > ROOMY_RANKS ? ".lanes.compact" : ".lanes",
    { style: `--steps:${frames.length};--ranks:${ranks.length};--bars:${barRows}`, "aria-hidden": "true" },
    ranks.map((_, lane) => place(h(".lane"), lane, 0, frames.length - 1)),
    cursor,
    bars.map(drawBar),
    columns,
    veil,
    h(".corner"),
    names,
  );
  const label = "Lanes, one for each rank. The arrow keys step through them.";
  const scroller = h(".scroller", { tabindex: 0, role: "group", "aria-label": label }, grid);
  let current = 0;

  function centre() {
    const { offsetLeft, offsetWidth } = columns[current];
    scroller.scrollLeft = offsetLeft + (offsetWidth - names[0].offsetWidth - scroller.clientWidth) / 2;
  }
  // A view may be drawn before it is on the page, and the projector size changes every width.
  new ResizeObserver(centre).observe(scroller);

  return {
    element: [scroller, drawLegend(frames, bars)],
    show(at) {
      columns[current].classList.remove("now");
      columns[(current = at)].classList.add("now");
      cursor.className = `cursor ${frames[at].tone}`;
      cursor.style.gridColumn = at + 2;
      veil.hidden = at === frames.length - 1;
      veil.style.gridColumn = `${at + 3} / -1`;
      centre();
    },
  };
}

function place(element, lane, from, to = from) {
  element.style.gridArea = `${lane + 2} / ${from + 2} / auto / ${to + 3}`;
  return element;
}

function drawName(rank, track, barRows) {
  const rows = track.role && [h("span", "version"), h("span", `value[${track.drawing.element}]`)];
  return h(".name", drawRank(rank), h("span.rows", rows, barRows > 0 && h("span", "saved")));
}

function drawColumn(frame, at, ranks, onclick) {
  const taking = frame.cells.flatMap((cell, lane) => (cell ? [lane] : []));
  const cells = frame.cells.map((cell, lane) => {
    const wired = frame.flow && lane >= taking[0] && lane <= taking.at(-1);
    const sends = frame.flow === "broadcast" && ranks[lane] === frame.source;
    const ends = `${lane === taking[0] ? ".top" : ""}${lane === taking.at(-1) ? ".bottom" : ""}`;
    const below = frame.flow === "broadcast" && ranks[lane] < frame.source ? ".upward" : "";
    const wire = wired && h(`.wire${ends}${below}`, cell && h(sends && taking.length > 1 ? ".tap" : ".tap.receives"));
    return h(cell ? ".cell" : ".cell.absent", wire, cell && drawCell(cell));
  });
  const title = [frame.label, frame.detail].join(" ");
  return h(
    `.column.${frame.tone}.is-${frame.kind}${frame.aside ? ".aside" : ""}.${frame.flow ?? ""}`,
    { style: `grid-column:${at + 2}`, onclick },
    h(".heading", { title }, h("strong", frame.label), h("span", frame.detail)),
    cells,
  );
}

function drawCell({ version, value, bumped, changed, note }) {
  if (note) return h("span.note", note);
  const counter = version === undefined ? h("span.counter.unknown") : drawCounter(`v${version}`, bumped);
  return [counter, drawValue(value, changed)];
}

function drawBar({ lane, row, start, end, version, fate, verdict, hit }) {
  const steps = end - start + 1;
  const overwritten = fate === "broken" || fate === "wrong";
  // Where the recorder missed the write, the bar breaks just before its end.
  const split = hit === undefined ? Math.max(0.5, steps - 1) : hit - start + 0.5;
  const { tone } = FATES[fate];
  const bar = h(
    `.bar.${fate}`,
    { style: `--row:${row};--split:${(100 * split) / steps}%` },
    h(`.before.${fate === "open" ? "idle" : "good"}`, `v${version}`, steps > 1 && " saved"),
    overwritten && h(`.after.${tone}`),
    hit !== undefined && fate !== "open" && drawHit(fate),
    h(`.verdict.${tone}`, ICONS[tone] && icon(ICONS[tone]), verdict),
  );
  return place(bar, lane, start, end);
}

/** Explains only the marks that this track uses. */
function drawLegend(frames, bars) {
  const cells = frames.flatMap((frame) => frame.cells);
  const hits = ["broken", "wrong", "harmless"].filter((fate) => bars.some((bar) => bar.fate === fate && "hit" in bar));
  const entries = [
    cells.some((cell) => cell?.bumped) && [drawCounter("v", true), "version counter bumped"],
    cells.some((cell) => cell?.changed) && [drawValue("", true), "value changed"],
    bars.length > 0 && [h("span.swatch.good"), FATES.intact.legend],
    ...hits.map((fate) => [drawHit(fate), FATES[fate].legend]),
    frames.some((frame) => frame.flow) && [icon("M13 2v10H3M6 8.5L2.5 12 6 15.5"), "sent between ranks"],
  ];
  return drawKey(entries);
}
