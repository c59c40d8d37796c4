// The error decoder: a box to paste into, and a card for each error found.
import { badge, fill, h, prose } from "../../../views/web/dom.js";
import { linkTo } from "./passages.js";
import { findErrors } from "./paste.js";
import { read } from "./readings.js";

const MAX_CARDS = 8;
const MAX_RANKS = 8;
const count = (number) => number.toLocaleString("en");

export function draw(element, { paste, examples, lessonsAt, limit, patterns, fixes }) {
  const placeholder = "A line, a traceback or a whole log";
  const box = h("textarea", { id: "paste", rows: 4, spellcheck: "false", placeholder, oninput: update, onpaste: refuseHuge });
  const isNewTorch = h("input", { type: "checkbox", onchange: update });
  const status = h("p.status", { role: "status" });
  const cards = h(".cards");
  const clear = h("button.quiet", { type: "button", onclick: () => (put(""), box.focus()) }, "Clear");
  const buttons = examples.map(([label, text]) => h("button", { type: "button", onclick: () => put(text) }, label));

  function put(text) {
    box.value = text;
    update();
  }

  function update() {
    const text = box.value;
    clear.hidden = !text;
    if (text.length > limit) return refuse(text);
    const readings = read(findErrors(text, patterns), fixes, isNewTorch.checked);
    fill(status, text.trim() && prose(summary(readings.length)));
    fill(cards, readings.slice(0, MAX_CARDS).map((reading) => card(reading, lessonsAt)));
  }

  // Before the browser lays it out, which would freeze the page.
  function refuseHuge(event) {
    const text = event.clipboardData.getData("text");
    if (text.length <= limit) return;
    event.preventDefault();
    refuse(text);
  }

  function refuse(text) {
    fill(status, `That is ${count(text.length)} characters, and the decoder reads up to ${count(limit)}. Paste the part around the first traceback.`);
    fill(cards);
  }

  element.append(
    h(
      ".decoder",
      h("p.ask", h("label", { for: "paste" }, "Paste your error"), " ", h("span.muted", "It is read here, and sent nowhere.")),
      box,
      h("label.release", isNewTorch, "It comes from PyTorch 2.12 or later"),
      h(".examples", buttons.length > 0 && h("span.muted", "Or try"), buttons, clear),
      status,
      cards,
    ),
  );
  put(paste);
}

function summary(found) {
  if (found === 0) {
    return "There is no error here that the decoder knows. It reads PyTorch's in-place error and the DDP errors that follow it. Include the line that starts with `RuntimeError`.";
  }
  const shown = found > MAX_CARDS ? ` The first ${MAX_CARDS} are shown.` : "";
  return found === 1 ? "One message recognised." : `${count(found)} different messages recognised. Start with the first.${shown}`;
}

function card({ kind, tone, title, ranks, facts = [], likely, others = [], advice, lessons = [] }, lessonsAt) {
  const more = ranks.length > MAX_RANKS ? ` and ${ranks.length - MAX_RANKS} more` : "";
  const rows = ranks.length ? [...facts, [ranks.length > 1 ? "Ranks" : "Rank", ranks.slice(0, MAX_RANKS).join(", ") + more]] : facts;
  const link = (passage) => {
    const { text, address } = linkTo(passage);
    return lessonsAt === null ? h("span", text) : h("a", { href: lessonsAt + address }, text);
  };
  return h(
    `.card.${tone}`,
    { "data-kind": kind },
    h("p.title", prose(title)),
    rows.length > 0 && h("dl", rows.map(([name, value]) => [h("dt", name), h("dd", prose(value))])),
    likely && h(".likely", { "data-cause": likely.id }, badge("info", "Fits best"), suspect(likely, link)),
    others.length > 0 && [
      h("p.kicker", likely ? "It could also be" : "The message cannot tell these apart"),
      h("ul", others.map((other) => h("li", { "data-cause": other.id }, suspect(other, link)))),
    ],
    h("p", prose(advice)),
    readOn(lessons, link),
  );
}

/** One with lessons of its own is a suspect for the in-place error, and its `check` is a run that confirms it. */
function suspect({ name, why, check, lessons }, link) {
  const title = h("b", prose(name), ". ");
  if (!lessons) return [title, prose(`${why} ${check}`)];
  return [h("p", title, prose(why)), h("p.check", h("span.muted", "Check: "), prose(check)), readOn(lessons, link)];
}

function readOn(lessons, link) {
  return lessons.length > 0 && h("p.lessons", h("span.muted", "Read on:"), lessons.map(link));
}
