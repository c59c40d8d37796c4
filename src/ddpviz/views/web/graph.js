// Autograd's graph. The grid places the boxes, across or downwards, and the wires are drawn to where they land.
import { h, svg } from "./dom.js";
import { drawCheck, drawCounter, drawHit, drawKey, drawSaved, drawValue } from "./marks.js";

const TONES = { broken: "bad", wrong: "warn", harmless: "info" };

export function drawGraph({ nodes, outlines, tensor, write }, clock) {
  const lanes = [...new Set([...nodes, tensor].filter(Boolean).map((each) => each.lane))].sort();
  const depths = Math.max(...[...nodes, tensor, write].filter(Boolean).map((each) => each.depth)) + 1;
  const place = (element, lane, first, last = first) => {
    element.style.cssText = `--lane:${lanes.indexOf(lane) + 1};--first:${first + 1};--end:${last + 2}`;
    return element;
  };
  const boxes = nodes.map((node) => place(drawNode(node, clock), node.lane, node.depth));
  const held = tensor && place(drawTensor(tensor, write, clock), tensor.lane, tensor.depth);
  const writer = write && place(drawWrite(write, clock), tensor.lane, write.depth);
  const between = (from, to) => boxes.filter((_, at) => nodes[at].lane === from.lane && from.depth < nodes[at].depth && nodes[at].depth < to.depth);
  const wires = nodes.flatMap((node, at) => [
    ...node.parents.map((parent) => flowWire(boxes[parent], boxes[at], nodes[parent], node, between(nodes[parent], node), clock)),
    ...(node.saved ? [holdWire(boxes[at], held, node, clock)] : []),
  ]);
  if (write) wires.push(makeWire(writer, held, "along", clock, (now) => (now < write.at ? null : `write head ${TONES[write.fate]}`)));
  const graph = h(
    ".graph",
    { tabindex: -1, style: `--depths:${depths};--lanes:${lanes.length}` },
    outlines.map(({ lane, first, last, title, detail }) => place(h(".outline", h("p", title, h("span", detail))), lane, first, last)),
    svg("svg.wires", wires.map((wire) => wire.element)),
    boxes,
    held,
    writer,
  );
  const watcher = new ResizeObserver(() => {
    if (!graph.offsetWidth) return; // hidden, or gone from the page: it has no sizes to draw to
    const isUpright = getComputedStyle(graph).getPropertyValue("--upright") === "1";
    wires.forEach((wire) => wire.route(isUpright));
    if (held) graph.scrollLeft = held.offsetLeft + (held.offsetWidth - graph.clientWidth) / 2;
  });
  [graph, ...boxes].forEach((element) => watcher.observe(element));
  const key = drawKey([
    [h("span.wire-sample.forward"), "forward"],
    nodes.some((node) => node.reached !== undefined) && [h("span.wire-sample.walked"), "backward has walked here"],
    tensor && [h("span.wire-sample.hold"), "the node holds this tensor"],
    tensor && [drawCounter("v", false), "its version now"],
  ]);
  return [graph, key];
}

/** A long name may wrap after its dots and underscores. */
function breakable(name) {
  return name.split(/(?<=[._])/).map((part) => [part, h("wbr")]);
}

function drawNode({ title, detail, folded, holds, at, reached, saved, check, tone }, clock) {
  const box = h(
    folded ? ".box.plain.folded-nodes" : ".box.plain",
    h("strong", h("span", breakable(title))),
    detail && h("small", breakable(detail)),
    holds.length > 0 && h(".holds", holds.map((text) => h("span", text))),
    saved && h(".tags", drawSaved(saved, clock), check && clock.from(reached, drawCheck(tone, check))),
  );
  clock.from(at, box);
  if (check) {
    clock.each((now) => {
      box.classList.toggle("plain", now < reached);
      box.classList.toggle(tone, now >= reached);
      if (now === reached) box.classList.add("now");
    });
  }
  return box;
}

function drawTensor({ name, role, readings }, write, clock) {
  const states = readings.map(({ at, version, bumped, changed }, index) => {
    const marks = [drawCounter(`v${version}`, bumped), changed && !bumped && drawValue("new value", true)];
    return clock.during(index ? at : 0, readings[index + 1]?.at, h(".tags", h("small", role), marks));
  });
  const box = h(`.box.tensor${write?.fate === "broken" ? ".overwritten" : ""}`, h("code", breakable(name)), states);
  return clock.from(readings[0].at, box);
}

function drawWrite({ at, title, detail, fate, later }, clock) {
  const again = later.map((each) => clock.from(each.at, h("small.again", each.text)));
  return clock.from(at, h(`.box.${TONES[fate]}`, h("strong", drawHit(fate), title), h("small", detail), again));
}

function flowWire(from, to, parent, child, obstacles, clock) {
  const stops = parent.tone === "bad" ? "bad" : "info";
  return makeWire(from, to, "along", clock, (now) => {
    if (now < child.at) return null;
    return now >= (parent.reached ?? Infinity) ? `walked tail ${stops}` : "forward head idle";
  }, obstacles);
}

function holdWire(from, to, { at, saved }, clock) {
  return makeWire(from, to, "across", clock, (now) => {
    if (now < at) return null;
    return now >= (saved.hit ?? Infinity) ? `hold cut ${TONES[saved.fate]}` : "hold good";
  });
}

/** `look(now)` gives its classes at a step, or null where it is not there yet. */
function makeWire(from, to, way, clock, look, obstacles = []) {
  const [line, head, tail] = ["path.line", "path.arrowhead.at-head", "path.arrowhead.at-tail"].map((each) => svg(each));
  const element = svg("g", line, head, tail);
  clock.each((now) => element.setAttribute("class", look(now) ?? "later"));

  function route(isUpright) {
    // The wire leaves and arrives along the axis u, whichever way the graph runs.
    const isVertical = isUpright === (way === "along");
    const point = (u, v) => (isVertical ? `${v} ${u}` : `${u} ${v}`);
    const [a, b, ...others] = [from, to, ...obstacles].map(({ offsetLeft: x, offsetTop: y, offsetWidth: width, offsetHeight: height }) =>
      isVertical ? { low: y, high: y + height, v: x + width / 2, side: x } : { low: x, high: x + width, v: y + height / 2, side: y },
    );
    const sign = b.low >= a.low ? 1 : -1;
    const [start, end] = sign > 0 ? [a.high, b.low] : [a.low, b.high];
    const size = 0.55 * parseFloat(getComputedStyle(from).fontSize);
    const inset = way === "along" ? sign * size * 0.8 : 0;
    // It keeps to its own lane, goes round the boxes there, and turns in the last gap.
    const [first, last] = [start + inset, end - inset];
    const room = way === "along" ? Math.min(Math.abs(last - first), 3.2 * size) : Math.abs(last - first);
    const v = others.length ? Math.min(...others.map((each) => each.side)) - size : a.v;
    const bend = (u0, v0, u1, v1) => `L${point(u0, v0)}C${point((u0 + u1) / 2, v0)} ${point((u0 + u1) / 2, v1)} ${point(u1, v1)}`;
    const detour = others.length ? bend(first, a.v, first + sign * room, v) : "";
    line.setAttribute("d", `M${point(start, a.v)}${detour}${bend(last - sign * room, v, last, b.v)}L${point(end, b.v)}`);
    const arrow = (u, v, back) => `M${point(u, v)}L${point(u + back * size * 1.2, v - size * 0.75)}L${point(u + back * size * 1.2, v + size * 0.75)}z`;
    head.setAttribute("d", arrow(end, b.v, -sign));
    tail.setAttribute("d", arrow(start, a.v, sign));
  }
  return { element, route };
}
