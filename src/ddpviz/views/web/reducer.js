// The reducer's checklist: a tray of parameters for each bucket, and the all-reduce that leaves when it is full.
import { h, icon } from "./dom.js";
import { SIGNS, drawKey } from "./marks.js";

const NOTES = { unused: "unused, says DDP", again: "ticked twice", missing: "never came" };

export function drawReducer({ buckets, end, ranks }, clock) {
  const kinds = new Set(buckets.flatMap(({ entries }) => entries.flatMap(({ ticks }) => ticks.map((tick) => tick.kind))));
  const key = drawKey([
    [h("strong", "bucket"), "gradients that DDP averages together, in one all-reduce"],
    [drawTick("waiting"), "DDP waits for this gradient"],
    [drawTick("gradient"), "the gradient has come"],
    kinds.has("unused") && [drawTick("unused"), "ticked by DDP, as unused"],
    kinds.has("again") && [drawTick("again"), "a second tick"],
    kinds.has("missing") && [drawTick("missing"), "never ticked"],
  ]);
  return [h(".reducer", buckets.map((bucket) => drawBucket(bucket, end, ranks, clock))), key];
}

function drawTick(kind) {
  return h(`span.tick.is-${kind}`, kind === "missing" ? "?" : kind !== "waiting" && icon(SIGNS.good));
}

const holds = ({ at, until = Infinity }, now) => at <= now && now < until;

function drawBucket({ number, entries, leaves, stays }, end, ranks, clock) {
  const tally = h("span.tally");
  const level = h(".level");
  const tray = h(".tray", h("p", h("strong", `bucket ${number}`), tally), h(".entries", entries.map((entry) => drawEntry(entry, clock))), level);
  const dots = h(".peers", ranks.slice(0, 8).map((rank) => h(`span.rank.r${rank % 8}`)));
  const sent = h(".box.good", h("strong", icon(SIGNS.exchange), "all-reduce"), dots);
  const isShort = entries.some(({ ticks }) => ticks.some((tick) => tick.kind === "missing"));
  const kept = h(isShort ? ".box.bad" : ".box.idle", h("strong", icon(isShort ? SIGNS.waits : SIGNS.none), "no all-reduce"), h("small", stays));
  const row = h(".bucket", tray, h(".chute"), leaves === undefined ? clock.from(end, kept) : clock.from(leaves, sent));
  clock.each((now) => {
    const ticked = entries.filter(({ ticks }) => ticks.some((tick) => tick.kind !== "missing" && holds(tick, now))).length;
    tally.textContent = `${ticked} of ${entries.length} ticked`;
    level.style.width = `${(100 * ticked) / entries.length}%`;
    row.classList.toggle("sent", now >= (leaves ?? Infinity));
  });
  return row;
}

function drawEntry({ name, ticks, named = true }, clock) {
  const [marks, note] = [h("span.ticks"), h("small")];
  const entry = h(".entry", { title: name }, marks, named && h("span.label", h("code", name), note));
  let drawn;
  clock.each((now) => {
    const current = ticks.filter((tick) => holds(tick, now));
    const last = current.at(-1)?.kind ?? "waiting";
    entry.className = `entry is-${last}${named ? " named" : ""}${current.at(-1)?.at === now ? " fresh" : ""}`;
    const kinds = current.length ? current.slice(-2).map((tick) => tick.kind) : ["waiting"];
    if (drawn === (drawn = kinds.join())) return;
    marks.replaceChildren(...kinds.map(drawTick));
    note.textContent = NOTES[last] ?? "";
  });
  return entry;
}
