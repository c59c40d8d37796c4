// Two lanes, the ranks and one device, with the measured distance between them at each stage of a step.
import { ICONS, fill, h, icon, prose, svg } from "./dom.js";
import { drawKey, drawRank } from "./marks.js";
import { drawDetails, drawOutcome } from "./report.js";
import { playScenes } from "./scenes.js";

const MOST_DOTS = 16;

export function draw(element, { report, reason, notes, question, scenes, from_start: fromStart }) {
  const player = scenes.length > 0 && playScenes(scenes, (drawing, clock) => drawParting(drawing, clock, fromStart), { question, atTarget: !fromStart });
  const remarks = notes.map((note) => h("p.remark.muted", prose(note)));
  const details = drawDetails({ ...report, tracks: scenes });
  fill(element, h(".timeline", drawOutcome(report), h("p.reason", prose(reason)), player && player.element, details, remarks));
  return () => player && player.stop();
}

function drawParting({ columns, rows, whole, losses, own, received }, clock, fromStart) {
  const size = Math.max(rows.length, losses.length - 1, own.length);
  const total = rows.reduce((sum, count) => sum + count, 0);
  const dots = (rank, count, shape) =>
    h(`.share.r${rank % 8}.${shape}`, Array.from({ length: Math.round(count * Math.min(1, MOST_DOTS / Math.max(total, whole))) }, () => h("span.dot")));
  const examples = (shape) => [
    [h(".shares", rows.map((count, rank) => dots(rank, count, shape))), h("small", rows.join(" + "))],
    [h(".shares.joined", whole === total ? rows.map((count, rank) => dots(rank, count, shape)) : dots(7, whole, shape)), h("small", `${whole || ""}`)],
  ];
  const longest = Math.max(1, received.length, ...own.map((arrow) => arrow.length));
  const unit = { length: 1, angle: 0 };
  const lanes = [
    examples("round"),
    examples("square"),
    [h(".losses", losses.slice(0, -1).map((loss, rank) => h(`strong.r${rank % 8}`, loss))), h("strong", losses.at(-1))],
    own.length ? [drawArrows(own, longest, true), drawArrows([unit], longest)] : [],
    [drawArrows([received], longest), drawArrows([unit], longest)],
  ];
  const stages = columns.map(({ title, gap, tone }, at) => {
    const [ranks, one] = lanes[at];
    const lane = (content) => clock.from(at, h(".box.plain", content));
    const mark = gap === "same" ? ICONS.good : tone !== "idle" && ICONS[tone];
    return h(`.stage.${tone}`, h("strong.title", title), lane(ranks), h(".between", clock.from(at, h("span.gap", mark && icon(mark), gap))), lane(one));
  });
  const names = h(".stage.names", h("span"), h("strong", size ? `${size} ranks` : "ranks"), h("span"), h("strong", "one device"));
  const key = drawKey([
    ...Array.from({ length: size }, (_, rank) => [drawRank(rank), ""]),
    [drawArrows([unit], 1), "a gradient, with its measured length and its angle to one device's"],
  ]);
  return [h(fromStart ? ".parting" : ".parting.whole", names, stages), key];
}

/** The ranks' own gradients fan out to either side. */
function drawArrows(arrows, longest, byRank = false) {
  const drawn = arrows.map(({ length, angle }, rank) => {
    const [reach, turn] = [Math.max(2, (36 * length) / longest), (angle * 180) / Math.PI];
    const path = `M0 0H${reach}M${reach - 5} -3.5L${reach} 0l-5 3.5`;
    return svg(`path${byRank ? `.r${rank % 8}` : ""}`, { d: path, transform: `rotate(${rank % 2 ? turn : -turn})` });
  });
  const lengths = arrows.length <= 3 && arrows.map(({ length }, rank) => h(byRank ? `small.r${rank}` : "small", length.toFixed(2)));
  return h(".arrows", svg("svg", { viewBox: "-28 -36 76 72" }, drawn), h(".lengths", lengths));
}
