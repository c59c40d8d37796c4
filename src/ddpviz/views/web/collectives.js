// A lane for each rank and a column for each round of calls. A wire joins the calls that match.
import { h, icon } from "./dom.js";
import { SIGNS, drawKey, drawRank } from "./marks.js";

const ROOMY_RANKS = 4;

export function drawCollectives({ ranks, columns }, clock) {
  const isFault = ({ tone }) => tone === "bad" || tone === "warn";
  const widths = columns.map((column) => (isFault(column) ? "var(--wide)" : "minmax(min-content, 1fr)")).join(" ");
  const drawn = columns.map((column, at) => drawRound(column, at, clock));
  const names = ranks.map((rank, lane) => h(".who", { style: `grid-row:${lane + 2}` }, drawRank(rank)));
  const grid = h(
    ranks.length > ROOMY_RANKS ? ".rounds.compact" : ".rounds",
    { style: `grid-template-columns:max-content ${widths};--ranks:${ranks.length}` },
    ranks.map((_, lane) => h(".track", { style: `grid-row:${lane + 2}` })),
    drawn,
    h(".who.corner"),
    names,
  );
  const scroller = h(".scroller", { tabindex: -1 }, grid);
  const fault = drawn[columns.findIndex(isFault)];
  let current;
  const centre = () => {
    const { offsetLeft, offsetWidth } = current ?? drawn[0]; // the overview has no current round
    scroller.scrollLeft = offsetLeft + (offsetWidth - names[0].offsetWidth - scroller.clientWidth) / 2;
  };
  clock.each((now) => {
    current = drawn[now] ?? fault;
    drawn.forEach((round) => round.classList.toggle("current", round === current));
    centre();
  });
  new ResizeObserver(centre).observe(scroller);
  const cells = columns.flatMap((column) => column.cells).filter(Boolean);
  const key = drawKey([
    [h("span.link-sample"), "these calls meet"],
    cells.some((cell) => cell.kind) && [h("span.unequal", "≠"), "these do not"],
    cells.some((cell) => cell.waits) && [icon(SIGNS.waits), "the rank never comes out of this call"],
  ]);
  return [scroller, key];
}

function drawRound({ at, title, tone, cells }, column, clock) {
  const lanes = cells.flatMap((cell, lane) => (cell ? [lane] : []));
  const links = lanes.slice(1).map((lane, index) => {
    const differs = (cells[lane].kind ?? 0) !== (cells[lanes[index]].kind ?? 0);
    const span = lane - lanes[index] + 1;
    const style = `grid-row:${lanes[index] + 2}/span ${span};--span:${span}`;
    return clock.from(at, h(differs ? ".link.differs" : ".link", { style }, differs && h("span.unequal", "≠")));
  });
  const boxes = lanes.map((lane) => {
    const box = clock.from(at, drawCall(cells[lane]));
    box.style.gridRow = lane + 2;
    return box;
  });
  const heading = h(".title", title, tone !== "info" && clock.from(at, icon(SIGNS[tone])));
  return h(`.round.${tone}`, { style: `grid-column:${column + 2}` }, heading, links, boxes);
}

function drawCall({ op, detail, tone, place, code, waits }) {
  if (!op) return h(`.box.missing.${tone}`, h("strong", "never comes"), h("small", detail, place && `, ${place}`));
  const name = h("strong", waits && icon(SIGNS.waits), op);
  if (code === undefined) return h(`.box.brief.${tone}`, name, h("small", detail), h("small.place", place));
  return h(`.box.${tone}`, h(".what", name, h("span", detail)), h("small.code", place, ": ", h("code", code)));
}
