// The timeline: a run's outcome, one tensor step by step, and what was found.
import { fill, h, prose } from "./dom.js";
import { drawLanes } from "./lanes.js";
import { makePlayer } from "./player.js";
import { drawDetails, drawOutcome } from "./report.js";
import { drawValues } from "./values.js";

export function draw(element, timeline) {
  return drawTimeline(element, timeline);
}

/**
 * Draws what Python's `build_timeline` returns into `element`, and returns a function that stops it playing.
 * With `atTarget` it opens on the write or the failure. With `details: false` it leaves out the findings.
 */
export function drawTimeline(element, timeline, { atTarget = false, details = true } = {}) {
  const player = playTimeline(timeline, atTarget);
  fill(element, h(".timeline", drawOutcome(timeline), player.element, details && drawDetails(timeline)));
  return () => player.stop?.();
}

export function playTimeline({ tracks, ranks, notes, folded }, atTarget) {
  if (tracks.length === 0) return { element: notes.map((note) => h("p.muted", prose(note))) };
  function drawTrack(track, jump) {
    const lanes = drawLanes(track, ranks, jump);
    const values = h(".values");
    function show(at) {
      fill(values, track.drawing.columns[at].panels.map(drawValues));
      lanes.show(at);
    }
    return { element: [lanes.element, values], show };
  }
  const more = folded > 0 && `${folded} more: run.timeline("name")`;
  return makePlayer(tracks, drawTrack, { heading: h("span.muted", "Following"), chooses: "Tensor", atTarget, more, notes });
}
