// Where the lessons answer each error: the lesson, the section's heading, and words from the answer itself.
export const PASSAGES = {
  broadcast: ["01_two_forwards", "Watch it happen", "The first forward saves the buffer"],
  writes: ["02_version_counters", "What counts as a write", "Methods that end in an underscore"],
  views: ["02_version_counters", "One memory, several names", "all give you a new tensor on the same memory"],
  otherBuffers: ["04_why_batchnorm", "Other layers", "BatchNorm is simply the commonest layer"],
  flags: ["05_newer_pytorch", "The flag changed too", "up to 2.11 raises"],
  decision: ["06_choosing_a_fix", "The decision", "take the first row that fits"],
  ownWrite: ["12_look_alikes", "A residual block", "which makes a new tensor"],
  anomaly: ["12_look_alikes", "Anomaly mode", "Anomaly mode names the operation"],
  earlyStep: ["12_look_alikes", "A generator and its critic", "is an in-place write to every parameter"],
  carriedState: ["12_look_alikes", "A state that is carried", "a graph that outlives its iteration"],
  unused: ["13_next_errors", "One head only", "A box was never ticked"],
  unusedOutput: ["13_next_errors", "When the flag is already on", "Return from forward"],
  readyTwice: ["13_next_errors", "Both heads", "A box was ticked twice"],
  graphChanged: ["13_next_errors", "The heads in turn", "The checklist changed"],
  loneRank: ["13_next_errors", "Validation", "A broadcast is a collective"],
  join: ["13_next_errors", "Uneven batches", "A rank that has finished stays in the block"],
  timeout: ["13_next_errors", "From a hang to a timeout", "the rank that waited"],
  explain: ["14_your_own_script", "A complete script", "To check a script"],
};

/** A link's text, and its address within the lessons' folder. The site shows the passage that `find` quotes. */
export function linkTo([lesson, heading, words]) {
  const anchor = heading.toLowerCase().replace(/[^a-z\d]+/g, "-");
  return { text: `Lesson ${parseInt(lesson, 10)}: ${heading}`, address: `${lesson}.html?find=${encodeURIComponent(words)}#${anchor}` };
}
