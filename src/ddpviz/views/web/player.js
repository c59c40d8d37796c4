// What views that step through time share: buttons, slider, play and keys, and the source line.
import { fill, h, icon, prose } from "./dom.js";

const PLAY_MILLISECONDS = 2600;
const OVERVIEW = -1; // the place before the first step, which shows the whole drawing
const SHAPES = {
  first: "M3.5 3v10M12 3L7 8l5 5",
  back: "M10.5 3l-5 5 5 5",
  next: "M5.5 3l5 5-5 5",
  last: "M12.5 3v10M4 3l5 5-5 5",
  play: "M4.5 3v10l8-5z",
  pause: "M5.5 3v10M10.5 3v10",
};

/**
 * A drawing with its controls, its sentence and its source line. `scenes` are what the list chooses from: each
 * has a label, frames, a start, a target and notes. `draw(scene, jump)` returns `{ element, show(at) }`.
 */
export function makePlayer(scenes, draw, { heading, chooses, atTarget, more, notes = [] }) {
  let scene, drawing;

  const controls = makeControls(show);
  const sentence = h("p.sentence", { "aria-live": "polite" });
  const tallest = h("p.tallest", { "aria-hidden": "true" });
  const [source, chart, footnote, role] = [".source", ".chart", "p.notes.muted", "span.muted"].map((each) => h(each));
  const chooser = h(
    "select",
    { "aria-label": chooses, onchange: () => open(scenes[chooser.selectedIndex]) },
    scenes.map((each) => h("option", each.label)),
    more && h("option", { disabled: true }, more),
  );
  const subject = h(".subject", heading, scenes.length > 1 ? chooser : scenes[0].label && h("code", scenes[0].label), role);
  const telling = h(".telling", sentence, tallest);
  const element = h(".player", { tabindex: -1, onkeydown: controls.onKey }, controls.element, telling, source, subject, chart, footnote);

  function open(chosen) {
    scene = chosen;
    drawing = draw(scene, controls.jump);
    fill(chart, drawing.element);
    fill(role, scene.role ? `(${scene.role})` : null);
    // An unseen copy of the longest sentence holds the height, so that the drawing stays put.
    const sentences = [scene.summary ?? "", ...scene.frames.map((frame) => frame.sentence)];
    fill(tallest, prose(sentences.reduce((a, b) => (b.length > a.length ? b : a))));
    const height = Math.max(...scene.frames.map((frame) => frame.excerpt?.lines.length ?? 0));
    source.style.setProperty("--lines", height);
    element.classList.toggle("sourceless", height === 0);
    const leftOut = scene.notes.length ? [`Not drawn: ${scene.notes.join("; ")}.`] : [];
    fill(footnote, prose([...leftOut, ...notes].join(" ")));
    const labels = scene.frames.map((frame) => frame.label);
    const opens = !atTarget ? scene.start : scene.summary ? OVERVIEW : (scene.target ?? scene.start);
    controls.open(labels, { start: scene.start, goal: scene.target, goalName: scene.target_name, opens });
  }

  function show(at) {
    const frame = scene.frames[at] ?? { sentence: scene.summary, tone: "info", excerpt: scene.frames.find((each) => each.excerpt)?.excerpt };
    telling.className = `telling ${frame.tone}`;
    fill(sentence, prose(frame.sentence));
    source.className = `source ${frame.tone}`;
    fill(source, drawSource(frame));
    drawing.show(at === OVERVIEW ? scene.frames.length : at);
  }

  open(scenes[0]);
  return { element, stop: controls.stop, jump: controls.jump, step: controls.step };
}

/** `onStep(at)` draws a step. Give `onKey` to the element inside which the arrow keys should work. */
export function makeControls(onStep) {
  let steps, timer;
  let at = 0;
  let following; // where Next leads

  const button = (name, label, action, extra = "") =>
    h(`button.${name}${extra}`, { type: "button", title: label, "aria-label": label, onclick: action }, icon(SHAPES[name]));
  const first = button("first", "First step", () => jump(0));
  const back = button("back", "Previous step", () => jump(at - 1));
  const next = button("next", "Next step", () => jump(following), ".primary");
  const last = button("last", "Last step", () => jump(Infinity));
  const play = button("play", "Play", () => (timer ? stop() : start()));
  const target = h("button.target", { type: "button", onclick: () => jump(steps.target) });
  const slider = h("input", { type: "range", min: 1, "aria-label": "Step", oninput: () => jump(slider.value - 1) });
  const count = h("span.count");
  const element = h(".controls", h(".buttons", first, back, next, last, play), target, h(".scrubber", slider, count));

  /** `labels` names each step. `goal` is the step that the "Go to" button leads to. */
  function open(labels, { start = 0, goal = null, goalName = "", opens = start } = {}) {
    steps = { labels, start, target: goal };
    slider.max = labels.length;
    target.hidden = goal === null;
    fill(target, `Go to ${goalName}`);
    stop();
    // A fault is often the last step. The reader has yet to see the others, so Next leads to them.
    show(opens, opens === labels.length - 1 && opens > start ? start : opens + 1);
  }

  function show(step, then = step + 1) {
    const { length } = steps.labels;
    [at, following] = [step, then];
    const place = at === OVERVIEW ? `Before step 1 of ${length}` : `Step ${at + 1} of ${length}`;
    slider.value = at + 1;
    slider.setAttribute("aria-valuetext", `${place}: ${steps.labels[at] ?? "the whole picture"}`);
    fill(count, place);
    if (following < at) label(next, "From the start", SHAPES.next, "From the start");
    else label(next, "Next step", SHAPES.next, "Next");
    // Not `disabled`: a button that had the focus would lose it, and the arrow keys with it.
    for (const each of [first, back]) each.setAttribute("aria-disabled", at <= 0);
    next.setAttribute("aria-disabled", following === length);
    last.setAttribute("aria-disabled", at === length - 1);
    onStep(at);
  }

  function jump(step) {
    stop();
    show(Math.max(0, Math.min(steps.labels.length - 1, step)));
  }

  function start() {
    show(at === steps.labels.length - 1 ? steps.start : at + 1);
    timer = setInterval(() => {
      show(Math.min(at + 1, steps.labels.length - 1));
      if (at === steps.labels.length - 1 || !element.isConnected) stop();
    }, PLAY_MILLISECONDS);
    label(play, "Pause", SHAPES.pause);
  }

  function stop() {
    if (!timer) return;
    timer = clearInterval(timer);
    label(play, "Play", SHAPES.play);
  }

  function onKey(event) {
    const step = { ArrowLeft: at - 1, ArrowRight: following, Home: 0, End: Infinity }[event.key];
    const modified = event.altKey || event.ctrlKey || event.metaKey || event.shiftKey;
    if (step === undefined || modified || event.target.matches("select")) return;
    event.preventDefault();
    jump(step);
  }

  // The last step is "the end" in any other scene too, however many steps that has. An overview is no step.
  const step = () => (at === OVERVIEW ? undefined : at === steps.labels.length - 1 ? Infinity : at);
  return { element, open, jump, stop, step, onKey };
}

function label(button, name, shape, text) {
  if (button.title === name && button.textContent === (text ?? "")) return;
  button.title = name;
  button.setAttribute("aria-label", name);
  fill(button, text, icon(shape));
}

export function drawSource({ excerpt, line }) {
  if (!excerpt) return h("p.nowhere.muted", "No line of your code belongs to this step.");
  const rows = excerpt.lines.map((text, offset) => {
    const number = excerpt.first + offset;
    const current = number === line;
    return h(current ? ".line.current" : ".line", { title: text.trim() }, h("span.number", number), h("span.text", text));
  });
  return [h("p.file.muted", excerpt.title === "cell" ? "your cell" : excerpt.title), rows];
}
